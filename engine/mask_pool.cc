#include "engine/mask_pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace nibble {
namespace {

// Nearly all masks are cached, so these sleep. There are several so that slow ones pass each other.
constexpr size_t kNumMaskThreads = 4;
// Less than a GPU's shortest forward pass, behind which the wait is hidden.
constexpr std::chrono::microseconds kMaskPatience(1000);

}  // namespace

MaskPool::~MaskPool() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void MaskPool::Post(std::vector<std::shared_ptr<Guide>> guides) {
  if (guides.empty()) return;
  while (threads_.size() < kNumMaskThreads) threads_.emplace_back([this] { Work(); });
  {
    const std::lock_guard lock(mutex_);
    for (std::shared_ptr<Guide>& guide : guides) queue_.push_back(std::move(guide));
  }
  has_work_.notify_one();
}

void MaskPool::WaitBriefly(const std::function<bool()>& done) {
  std::unique_lock lock(mutex_);
  has_results_.wait_for(lock, kMaskPatience, done);
}

MaskPool::Queue::iterator MaskPool::NextJob() {
  return std::find_if(queue_.begin(), queue_.end(), [this](const std::shared_ptr<Guide>& guide) {
    return std::count(busy_.begin(), busy_.end(), guide->grammar()) == 0;
  });
}

void MaskPool::Work() {
  std::unique_lock lock(mutex_);
  while (!closed_) {
    const auto job = NextJob();
    if (job == queue_.end()) {
      has_results_.notify_one();
      has_work_.wait(lock);
      continue;
    }
    std::shared_ptr<Guide> guide = std::move(*job);
    queue_.erase(job);
    const Grammar* grammar = guide->grammar();
    busy_.push_back(grammar);
    if (NextJob() != queue_.end()) has_work_.notify_one();
    lock.unlock();
    guide->Update();
    guide.reset();  // It may take its grammar with it.
    lock.lock();
    busy_.erase(std::find(busy_.begin(), busy_.end(), grammar));
  }
}

}  // namespace nibble
