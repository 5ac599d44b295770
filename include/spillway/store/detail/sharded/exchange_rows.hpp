// Gathers rows of a sharded table, where each rank may want other rows.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include <spillway/comm/detail/together.hpp>
#include <spillway/shard/cut.hpp>
#include <spillway/store/detail/tier/row_list.hpp>
#include <spillway/store/lease.hpp>

namespace spillway::detail {

/// The rows that each rank wants, and which rank keeps each.
class RowExchange {
 public:
  /// `wanted` has each rank's rows as bytes, and `kept` the rows of the table that each rank keeps.
  RowExchange(const std::vector<std::string>& wanted, std::vector<IndexRange> kept, int rank,
              std::size_t row_bytes)
      : kept_(std::move(kept)),
        row_bytes_(row_bytes),
        sent_(kept_.size()),
        received_(kept_.size()) {
    const auto own = static_cast<std::size_t>(rank);
    for (std::size_t asker = 0; asker < wanted.size(); ++asker) {
      for (std::size_t at = 0; at < wanted[asker].size(); at += sizeof(std::int64_t)) {
        std::int64_t row = 0;
        std::memcpy(&row, &wanted[asker][at], sizeof row);
        const std::size_t keeper = keeper_of(row);
        if (keeper == own) to_send_.push_back(row - kept_[own].begin), ++sent_[asker];
        if (asker == own) keepers_.push_back(keeper), ++received_[keeper];
      }
    }
  }

  /// Among this rank's own.
  const std::vector<std::int64_t>& rows_to_send() const { return to_send_; }
  std::size_t buffer_bytes() const { return (to_send_.size() + keepers_.size()) * row_bytes_; }

  /// Collective. `buffer` begins with the rows to send. Returns where each wanted row then is in
  /// it.
  template <Communicator Comm>
  std::vector<const std::byte*> run(const Comm& comm, std::byte* buffer,
                                    std::string_view label) const {
    std::vector<std::span<const std::byte>> send;
    std::vector<std::span<std::byte>> receive;
    const auto take = [&](std::size_t rows) {
      return std::span(std::exchange(buffer, buffer + rows * row_bytes_), rows * row_bytes_);
    };
    for (const std::size_t rows : sent_) send.push_back(take(rows));
    for (const std::size_t rows : received_) receive.push_back(take(rows));
    comm.wait(comm.all_to_all({.send = send, .receive = receive, .label = label}));
    std::vector<const std::byte*> places;
    places.reserve(keepers_.size());
    for (const std::size_t keeper : keepers_) {
      places.push_back(std::exchange(receive[keeper], receive[keeper].subspan(row_bytes_)).data());
    }
    return places;
  }

 private:
  std::size_t keeper_of(std::int64_t row) const {
    const auto before = [&](const IndexRange& rows) { return rows.end <= row; };
    return static_cast<std::size_t>(std::partition_point(kept_.begin(), kept_.end(), before) -
                                    kept_.begin());
  }

  std::vector<IndexRange> kept_;
  std::size_t row_bytes_;
  std::vector<std::size_t> sent_;
  std::vector<std::size_t> received_;
  std::vector<std::int64_t> to_send_;
  std::vector<std::size_t> keepers_;  ///< Of the rows that this rank wants.
};

/// Collective, through `layer`. `kept` is as for RowExchange.
template <Communicator Comm, class Layer, class Store>
void exchange_rows(const Comm& comm, Layer& layer, Store& store, TensorId id, TensorId local,
                   std::vector<IndexRange> kept, std::span<const std::int64_t> rows,
                   const TensorView& to, [[maybe_unused]] const typename Store::Access& access,
                   const std::string& label) {
  std::size_t row_bytes = 0;
  const std::vector<std::string> wanted = layer.over_ranks(label, [&] {
    const std::int64_t first = store.with_range(id, "gather_rows", [&](const Range& range) {
      row_bytes = check_gather(range.spec(), range.slice, rows, to);
      if (range.slice.cut != Cut::elements) return range.first_row();
      fail(Errc::invalid_argument, label, ": give the table, or rows of it");
    });
    std::vector<std::int64_t> in_table(rows.begin(), rows.end());
    for (std::int64_t& row : in_table) row += first;
    return std::string(reinterpret_cast<const char*>(in_table.data()),
                       in_table.size() * sizeof first);
  });
  const RowExchange exchange(wanted, std::move(kept), comm.rank(), row_bytes);
  Reservation charged;
  std::vector<std::byte> buffer;
  layer.over_ranks(label, [&] {
    charged = layer.reserve(exchange.buffer_bytes());
    buffer.resize(exchange.buffer_bytes());
    const auto count = static_cast<std::int64_t>(exchange.rows_to_send().size());
    store.gather_rows(local, exchange.rows_to_send(),
                      {buffer.data(), to.dtype(), to.shape().with(0, count)}, {});
    return std::string();
  });
  const std::vector<const std::byte*> places = exchange.run(comm, buffer.data(), label);
  const auto produce = [&](std::size_t first, std::span<std::byte> piece) {
    for (std::size_t at = first; at < first + piece.size();) {
      const std::size_t bytes = std::min(row_bytes - at % row_bytes, first + piece.size() - at);
      std::memcpy(&piece[at - first], places[at / row_bytes] + at % row_bytes, bytes);
      at += bytes;
    }
  };
  if constexpr (Store::is_discrete) {
    store.fill(to, access, produce);
  } else {
    produce(0, to.bytes());
  }
}

}  // namespace spillway::detail
