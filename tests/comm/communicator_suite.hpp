// What every Communicator over host memory must pass, at any rank count.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include <spillway/comm/communicator.hpp>
#include <spillway/comm/gather_values.hpp>

#include "support/files.hpp"
#include "support/test.hpp"

namespace spillway::test {

template <class T>
std::span<std::byte> bytes_of(std::vector<T>& values) {
  return std::as_writable_bytes(std::span(values));
}

template <Communicator Comm>
class CommunicatorSuite {
  using Bytes = std::vector<std::byte>;
  using Sizes = std::vector<std::size_t>;

 public:
  /// Collective. With `owned`, requests carry an owner. A model whose communicators must all be
  /// used in one order, as NCCL's must, sets `one_order`.
  static void run(const Comm& comm, bool owned, bool one_order = false) {
    CommunicatorSuite suite(comm, owned);
    for (unsigned seed = 0; seed < seed_count(2); ++seed) {
      INFO("seed " << seed);
      suite.gathers(seed);
      suite.broadcasts(seed);
      suite.exchanges(seed);
      suite.sums_do_not_depend_on_cuts(seed);
    }
    suite.reduces_every_type();
    suite.reduces_booleans();
    suite.keeps_order();
    suite.splits(one_order);
    suite.refuses_bad_requests();
    suite.can_be_abandoned();
    CHECK(suite.owner_.use_count() == (owned ? 1 : 0));
  }

 private:
  CommunicatorSuite(const Comm& comm, bool owned)
      : comm_(comm), owner_(owned ? std::make_shared<int>() : nullptr) {}

  /// The same on every rank. A third of them are 0.
  Sizes random_parts(std::mt19937& random, std::size_t largest, std::size_t unit = 1) const {
    Sizes parts(size_);
    for (std::size_t& part : parts) part = random() % 3 == 0 ? 0 : random() % largest * unit;
    return parts;
  }
  static std::size_t sum(const Sizes& parts, std::size_t count) {
    return std::accumulate(parts.data(), parts.data() + count, std::size_t{0});
  }

  void gathers(unsigned seed) const {
    std::mt19937 random(seed);
    std::vector<Sizes> parts;
    std::vector<Bytes> data;
    for (const std::size_t largest : {1U, 9U, 5000U, 70U}) {
      parts.push_back(random_parts(random, largest));
      const Bytes whole = random_bytes(sum(parts.back(), size_), largest);
      const std::size_t own = sum(parts.back(), rank_);
      std::copy_n(whole.data() + own, parts.back()[rank_],
                  data.emplace_back(whole.size()).data() + own);
    }
    std::vector<GatherBuffer> buffers(data.size());
    for (std::size_t i = 0; i < data.size(); ++i) buffers[i] = {data[i], parts[i]};
    const CommTicket ticket = comm_.all_gather({.buffers = buffers, .owner = owner_});
    buffers.clear();  // The lists are free at once.
    parts.clear();
    comm_.wait(ticket);
    std::size_t index = 0;
    for (const std::size_t largest : {1U, 9U, 5000U, 70U}) {
      CHECK(same_bytes(data[index], random_bytes(data[index].size(), largest)));
      ++index;
    }
  }

  void broadcasts(unsigned seed) const {
    for (const std::size_t size : {0U, 1U, 4096U, 20'011U}) {
      const std::size_t root = (seed + size) % size_;
      Bytes data = random_bytes(size, rank_);
      comm_.wait(
          comm_.broadcast({.bytes = data, .source = static_cast<int>(root), .owner = owner_}));
      CHECK(same_bytes(data, random_bytes(size, root)));
    }
  }

  void exchanges(unsigned seed) const {
    const auto message = [&](std::size_t from, std::size_t to) {
      return random_bytes((from * 2 + to + seed) % 4 * 777, from * size_ + to);
    };
    std::vector<Bytes> sent(size_);
    std::vector<Bytes> received(size_);
    for (std::size_t peer = 0; peer < size_; ++peer) {
      sent[peer] = message(rank_, peer);
      received[peer].resize(message(peer, rank_).size());
    }
    const std::vector<std::span<const std::byte>> send(sent.begin(), sent.end());
    const std::vector<std::span<std::byte>> receive(received.begin(), received.end());
    comm_.wait(comm_.all_to_all({.send = send, .receive = receive, .owner = owner_}));
    for (std::size_t peer = 0; peer < size_; ++peer) {
      CHECK(same_bytes(received[peer], message(peer, rank_)));
    }
  }

  void sums_do_not_depend_on_cuts(unsigned seed) const {
    std::mt19937 shared(seed);
    Sizes parts = random_parts(shared, 900, sizeof(float));
    parts.back() += 40;
    const std::size_t count = sum(parts, size_) / sizeof(float);
    std::vector<float> terms(count);
    std::mt19937 own(seed * 100 + static_cast<unsigned>(rank_));
    for (float& term : terms) {
      term = std::ldexp(std::normal_distribution<float>()(own), static_cast<int>(own() % 20));
    }
    std::vector<float> whole = terms;
    comm_.wait(comm_.all_reduce({.bytes = bytes_of(whole), .owner = owner_}));
    const auto expected = bytes_of(whole).subspan(sum(parts, rank_), parts[rank_]);

    Bytes unaligned(parts[rank_] + 1);
    ReduceScatterRequest request{.input = bytes_of(terms),
                                 .output = std::span(unaligned).subspan(1),
                                 .part_bytes = parts,
                                 .owner = owner_};
    const Comm small = comm_.split({.scratch_bytes = 4096 + 1000 * (rank_ + 1)});
    small.wait(small.reduce_scatter(request));
    CHECK(same_bytes(request.output, expected));

    request.output = bytes_of(terms).subspan(sum(parts, rank_), parts[rank_]);
    comm_.wait(comm_.reduce_scatter(request));
    CHECK(same_bytes(request.output, expected));
  }

  template <class T>
  static T number(float value) {
    if constexpr (std::is_arithmetic_v<T>) {
      return static_cast<T>(value);
    } else {
      return T::from(value);
    }
  }
  static Bytes numbers(const DType& dtype, const std::vector<float>& values) {
    Bytes bytes(values.size() * dtype.block_bytes());
    detail::visit_arithmetic(dtype, [&]<class T>(T) {
      for (std::size_t i = 0; i < values.size(); ++i) {
        const T value = number<T>(values[i]);
        std::memcpy(&bytes[i * sizeof value], &value, sizeof value);
      }
    });
    return bytes;
  }

  void reduces_every_type() const {
    std::size_t index = 0;
    for (const DType& dtype :
         {DType::f64, DType::f32, DType::f16, DType::bf16, DType::i64, DType::i32, DType::i16,
          DType::i8, DType::u64, DType::u32, DType::u16, DType::u8}) {
      const bool is_float = index < 4;
      const float lowest = index++ < 8 ? -3 : 0;
      std::vector<Bytes> data;
      std::vector<Bytes> expected;
      data.reserve(4);
      CommTicket last;
      for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg, ReduceOp::max, ReduceOp::min}) {
        if (op == ReduceOp::avg && !is_float) continue;
        std::vector<float> own(37);
        std::vector<float> result(own.size());
        for (std::size_t i = 0; i < own.size(); ++i) {
          const auto step = static_cast<float>(i % 3);
          const auto ranks = static_cast<float>(size_);
          own[i] = lowest + step * static_cast<float>((rank_ + i) % size_);
          const float mean = lowest + step * (ranks - 1) / 2;
          result[i] = op == ReduceOp::sum   ? mean * ranks
                      : op == ReduceOp::avg ? mean
                      : op == ReduceOp::max ? lowest + step * (ranks - 1)
                                            : lowest;
        }
        // A NaN on any one rank reaches the result.
        for (std::size_t i = 0; is_float && i < size_ && i < own.size(); ++i) {
          result[i] = std::numeric_limits<float>::quiet_NaN();
          if (i == rank_) own[i] = result[i];
        }
        expected.push_back(numbers(dtype, result));
        last = comm_.all_reduce({.bytes = data.emplace_back(numbers(dtype, own)),
                                 .dtype = dtype,
                                 .op = op,
                                 .owner = owner_});
      }
      comm_.wait(last);
      INFO(dtype.name());
      CHECK((data == expected));
    }
  }

  void reduces_booleans() const {
    for (const ReduceOp op : {ReduceOp::max, ReduceOp::min}) {
      std::vector<std::uint8_t> truths{0, rank_ == 0, rank_ + 1 == size_, 1};
      comm_.wait(comm_.all_reduce({bytes_of(truths), DType::boolean, op, "", owner_}));
      const std::uint8_t some = op == ReduceOp::max || size_ == 1;
      CHECK(truths == std::vector<std::uint8_t>{0, some, some, 1});
    }
  }

  void keeps_order() const {
    const Sizes parts(size_, 300 * sizeof(std::int32_t));
    std::vector<std::int32_t> ones(300 * size_, 1);
    std::vector<std::int32_t> total(300, -5);
    ReduceScatterRequest request{bytes_of(ones), bytes_of(total), parts, DType::i32,
                                 ReduceOp::sum,  false,           "",    owner_};
    const CommTicket first = comm_.reduce_scatter(request);
    request.accumulate = true;
    for (int i = 0; i < 4; ++i) static_cast<void>(comm_.reduce_scatter(request));
    const CommTicket last = comm_.barrier();
    while (!comm_.is_done(last)) comm_.progress();
    CHECK(comm_.is_done(first));
    CHECK(comm_.is_done({}));
    comm_.wait(last);
    CHECK(std::count(total.begin(), total.end(), 5 * comm_.size()) == 300);
  }

  void splits(bool one_order) const {
    const Comm half = comm_.split({.color = comm_.rank() % 2, .key = -comm_.rank()});
    std::vector<int> members;
    for (int rank = comm_.size() - 1; rank >= 0; --rank) {
      if (rank % 2 == comm_.rank() % 2) members.push_back(comm_.world_rank(rank));
    }
    REQUIRE(half.size() == static_cast<int>(members.size()));
    CHECK(half.world_rank(half.rank()) == comm_.world_rank(comm_.rank()));
    // Only one half splits again, so that the ranks have made different numbers of groups.
    const Comm again = comm_.rank() % 2 == 0 ? half.split({}) : half;
    CHECK(gather_values(again, comm_.world_rank(comm_.rank())) == members);

    // A duplicate has an order of its own.
    const Comm other = comm_.split({});
    std::vector<int> a{comm_.rank() + 1};
    std::vector<int> b{comm_.rank() + 2};
    CommTicket on_other;
    const bool other_first = one_order || rank_ % 2 == 0;
    if (other_first) on_other = other.broadcast({.bytes = bytes_of(b)});
    const CommTicket on_own = comm_.broadcast({.bytes = bytes_of(a)});
    if (!other_first) on_other = other.broadcast({.bytes = bytes_of(b)});
    comm_.wait(on_own);
    other.wait(on_other);
    CHECK(a[0] == 1);
    CHECK(b[0] == 2);
  }

  void refuses_bad_requests() const {
    const auto refused = [](auto start, const char* words) {
      check_error(Errc::invalid_argument, [&] { static_cast<void>(start()); }, words);
    };
    Bytes data(8 * size_ + 4);
    const auto input = std::span(data).first(8 * size_);
    const Sizes parts(size_, 8);
    const GatherBuffer buffers[] = {{data, parts}, {data, {}}};
    refused([&] { return comm_.all_gather({{buffers, 1}, "w"}); }, "'w': the parts add up to");
    refused([&] { return comm_.all_gather({{buffers + 1, 1}}); }, "one for each rank");
    refused([&] { return comm_.reduce_scatter({input, {}, parts}); }, "the output has 0");
    const auto shifted = std::span(data).subspan(8 * rank_ + 4, 8);
    refused([&] { return comm_.reduce_scatter({input, shifted, parts}); }, "overlaps");
    refused([&] { return comm_.all_reduce({data, DType::f64}); }, "whole elements of f64");
    refused([&] { return comm_.all_reduce({data, DType::f4}); }, "no arithmetic");
    refused([&] { return comm_.all_reduce({data, DType::i32, ReduceOp::avg}); }, "no avg");
    refused([&] { return comm_.all_reduce({data, DType::boolean}); }, "max for OR");
    const auto own = input.subspan(8 * rank_, 8);
    refused(
        [&] {
          return comm_.reduce_scatter({input, own, parts, DType::boolean, ReduceOp::max, true});
        },
        "no sum");
    refused([&] { return comm_.broadcast({data, comm_.size()}); }, "no rank");
    refused([&] { return comm_.all_to_all({}); }, "one for each rank");
    refused([&] { return comm_.world_rank(-1); }, "no rank -1");
    refused([&] { return comm_.is_done({UINT64_MAX}); }, "not this communicator's");
    comm_.wait(comm_.barrier());
  }

  void can_be_abandoned() const {
    const Comm doomed = comm_.split({});
    const CommTicket done = doomed.barrier();
    doomed.wait(done);
    comm_.wait(comm_.barrier());
    if (rank_ + 1 == size_) doomed.abandon("the disk is full");
    for (int attempt = 0; attempt < 2; ++attempt) {
      check_error(Errc::communication, [&] { doomed.wait(doomed.barrier()); }, "the disk is full");
    }
    CHECK(doomed.is_done(done));
    comm_.wait(comm_.barrier());
  }

  Comm comm_;
  std::shared_ptr<const void> owner_;
  std::size_t rank_ = static_cast<std::size_t>(comm_.rank());
  std::size_t size_ = static_cast<std::size_t>(comm_.size());
};

}  // namespace spillway::test
