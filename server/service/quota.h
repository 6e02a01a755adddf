// A total that many threads draw on, such as of connections or of bytes held in memory.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

namespace nibble {

class Quota {
 public:
  // What one user has drawn. It goes back with this, which may outlive the quota.
  class Share {
   public:
    explicit Share(const Quota& quota) : left_(quota.left_) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() { *left_ += amount_; }

    // False, with nothing drawn, if too little is left.
    [[nodiscard]] bool GrowTo(size_t amount) {
      if (amount <= amount_) return true;
      const size_t more = amount - amount_;
      size_t left = left_->load();
      do {
        if (left < more) return false;
      } while (!left_->compare_exchange_weak(left, left - more));
      amount_ = amount;
      return true;
    }

   private:
    const std::shared_ptr<std::atomic<size_t>> left_;
    size_t amount_ = 0;
  };

  explicit Quota(size_t total) : left_(std::make_shared<std::atomic<size_t>>(total)) {}

 private:
  std::shared_ptr<std::atomic<size_t>> left_;
};

// A request of up to this size draws no bytes, so that large ones cannot crowd it out.
constexpr size_t kUnmeteredRequestBytes = size_t{64} << 10;

// Connections that a port takes past its limit, so that they can probe or be told of that limit.
constexpr size_t kMaxSurplusConnections = 1024;

}  // namespace nibble
