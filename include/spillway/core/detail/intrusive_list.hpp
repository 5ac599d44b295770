#pragma once

#include <spillway/version.hpp>

namespace spillway::detail {

/// A base that lets an object be in one IntrusiveList with this `Tag`. It leaves when destroyed.
template <class Tag>
class ListHook {
 public:
  ListHook() = default;
  ListHook(const ListHook&) = delete;
  ListHook& operator=(const ListHook&) = delete;
  ~ListHook() { unlink(); }

  bool linked() const { return next_ != this; }
  void unlink() {
    next_->previous_ = previous_;
    previous_->next_ = next_;
    previous_ = next_ = this;
  }

 private:
  template <class, class>
  friend class IntrusiveList;
  ListHook* previous_ = this;
  ListHook* next_ = this;
};

/// A list of objects that it does not own, which never allocates. (Boost's would be a dependency.)
template <class Item, class Tag = Item>
class IntrusiveList {
  using Hook = ListHook<Tag>;

 public:
  bool empty() const { return !head_.linked(); }
  Item& front() const { return static_cast<Item&>(*head_.next_); }

  /// Takes it from whichever list it is in.
  void push_back(Item& item) {
    Hook& hook = item;
    hook.unlink();
    hook.previous_ = head_.previous_;
    hook.next_ = &head_;
    head_.previous_ = head_.previous_->next_ = &hook;
  }
  static void remove(Item& item) { static_cast<Hook&>(item).unlink(); }

  /// `visit` may remove the item that it is given.
  template <class Visit>
  void for_each(Visit visit) const {
    for (Hook* next = head_.next_; next != &head_;) {
      Item& item = static_cast<Item&>(*next);
      next = next->next_;
      visit(item);
    }
  }

 private:
  Hook head_;
};

}  // namespace spillway::detail
