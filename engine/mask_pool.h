// The threads that make grammars' masks while the model runs.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/scheduler/guide.h"

namespace nibble {

// One thread calls its methods. Its own threads start with the first work.
class MaskPool {
 public:
  ~MaskPool();

  // Updates the guides, for which BeginUpdate has returned true.
  void Post(std::vector<std::shared_ptr<Guide>> guides);
  // Returns when `done` holds, or after the short time for which a step may wait for masks.
  void WaitBriefly(const std::function<bool()>& done);

 private:
  using Queue = std::deque<std::shared_ptr<Guide>>;

  void Work();
  Queue::iterator NextJob();

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_results_;
  Queue queue_;
  // A grammar makes one mask at a time, so a second thread would only wait for it.
  std::vector<const Grammar*> busy_;
  bool closed_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace nibble
