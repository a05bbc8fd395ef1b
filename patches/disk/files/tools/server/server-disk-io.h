#pragma once

// threads for a disk that may be slow, or hang. they are never joined, so a job has to own all that it uses

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

#ifndef _WIN32
#    include <signal.h>
#    include <sys/resource.h>
#endif

using server_disk_clock = std::chrono::steady_clock;

// does its jobs in order, in the background
struct server_disk_writer {
    server_disk_writer() { std::thread(run, queue).detach(); }

    ~server_disk_writer() {
        std::lock_guard lock(queue->mutex);

        queue->is_closed = true;
        queue->changed.notify_all();
    }

    // size: the memory that the job holds
    void add(size_t size, std::function<void()> job) {
        std::lock_guard lock(queue->mutex);

        if (queue->jobs.empty()) {
            queue->t_progress = server_disk_clock::now();
        }

        queue->jobs.emplace_back(size, std::move(job));
        queue->size += size;
        queue->changed.notify_all();
    }

    bool has_room() const {
        std::lock_guard lock(queue->mutex);

        return queue->size < 512 * 1024 * 1024;
    }

    bool is_stuck() const {
        std::lock_guard lock(queue->mutex);

        return !queue->jobs.empty() && server_disk_clock::now() > queue->t_progress + std::chrono::seconds(10);
    }

    // until all jobs are done
    void wait(server_disk_clock::time_point deadline) const {
        std::unique_lock lock(queue->mutex);

        queue->changed.wait_until(lock, deadline, [&] { return queue->jobs.empty(); });
    }

  private:
    struct shared {
        std::mutex              mutex;
        std::condition_variable changed;

        std::deque<std::pair<size_t, std::function<void()>>> jobs;

        size_t size      = 0;
        bool   is_closed = false;

        server_disk_clock::time_point t_progress;
    };

    const std::shared_ptr<shared> queue = std::make_shared<shared>();

    static void run(const std::shared_ptr<shared> & queue) {
#ifndef _WIN32
        // a limit on the size of files then fails the write, and does not end the process
        sigset_t signals;
        sigfillset(&signals);
        pthread_sigmask(SIG_BLOCK, &signals, nullptr);
#endif
#ifdef __linux__
        // here this is the priority of one thread
        setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + 10);
#endif

        std::unique_lock lock(queue->mutex);

        while (queue->changed.wait(lock, [&] { return queue->is_closed || !queue->jobs.empty(); }), !queue->is_closed) {
            auto job = std::move(queue->jobs.front().second);

            lock.unlock();
            job();
            job = nullptr;
            lock.lock();

            queue->size -= queue->jobs.front().first;
            queue->jobs.pop_front();
            queue->t_progress = server_disk_clock::now();
            queue->changed.notify_all();
        }
    }
};

// does one job at a time, while the caller waits
struct server_disk_reader {
    // after a job that was late, the disk is left alone for a while
    bool is_ready() const {
        return server_disk_clock::now() >= t_ready &&
               (!last.valid() || last.wait_for(std::chrono::seconds(0)) == std::future_status::ready);
    }

    // false if the job is not done by the deadline
    bool run(server_disk_clock::time_point deadline, std::function<void()> job) {
        std::packaged_task<void()> task(std::move(job));

        last = task.get_future();

        std::thread(std::move(task)).detach();

        if (last.wait_until(deadline) == std::future_status::ready) {
            last.get();
            return true;
        }

        t_ready = server_disk_clock::now() + std::chrono::seconds(10);

        return false;
    }

  private:
    std::future<void> last;

    server_disk_clock::time_point t_ready;
};
