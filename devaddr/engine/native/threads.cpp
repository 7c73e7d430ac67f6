#include "threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

namespace devaddr {
namespace {

struct Job {
  const std::function<void()>& work;
  std::int64_t wanted, running;
};

// Never destroyed: its threads are detached, and wait on it until the process ends.
struct Pool {
  std::mutex lock;  // guards the rest, and the counts of each job
  std::condition_variable posted, finished;
  std::vector<Job*> jobs;
  std::int64_t threads = 0;

  void serve() {
    std::unique_lock held(lock);
    for (;;) {
      posted.wait(held, [&] { return !jobs.empty(); });
      Job& job = *jobs.back();
      if (!--job.wanted) jobs.pop_back();
      job.running++;
      held.unlock();
      try {
        job.work();
      } catch (const std::bad_alloc&) {  // no buffers for this thread, so it took no task
      }
      held.lock();
      if (!--job.running) finished.notify_all();
    }
  }
};

std::atomic<int> limit{0};  // not set yet
Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);

// Offers a job to the pool for as long as it lives.
class Offer {
 public:
  Offer(const std::function<void()>& work, std::int64_t helpers) : job_{work, helpers, 0} {
    const std::lock_guard held(pool->lock);
    try {
      for (; pool->threads < helpers; pool->threads++) std::thread(&Pool::serve, pool).detach();
    } catch (const std::system_error&) {  // the process has all the threads it may: make do
    }
    pool->jobs.push_back(&job_);
    while (helpers--) pool->posted.notify_one();
  }

  ~Offer() {
    std::unique_lock held(pool->lock);
    pool->jobs.erase(std::remove(pool->jobs.begin(), pool->jobs.end(), &job_), pool->jobs.end());
    pool->finished.wait(held, [&] { return !job_.running; });
  }

 private:
  Job job_;
};

}  // namespace

void set_num_threads(int count) { limit = count; }
int num_threads() { return limit; }

void in_parallel(std::int64_t most, const std::function<void()>& work) {
  const std::int64_t helpers = std::min<std::int64_t>(most, limit) - 1;
  if (helpers < 1) return work();
  const Offer offer(work, helpers);
  work();
}

}  // namespace devaddr
