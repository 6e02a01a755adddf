// One call of any RPC, from its metadata to its status. No call holds a thread.
//
// On the wire a single request is a stream of one, and it is served as such. gRPC would otherwise
// read it whole, for as long as the client cares to take, before its key could be looked at.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "engine/base/error.h"
#include "server/grpc/convert.h"
#include "server/grpc/grpc_server.h"
#include "server/grpc/key_check.h"
#include "server/grpc/request_id.h"
#include "server/grpc/task_loop.h"
#include "server/service/quota.h"
#include "server/service/service.h"

namespace nibble {

// What all the calls of one server share. It outlives them.
struct CallSite {
  Service& service;
  const GrpcOptions options;
  TaskLoop loop{};
  const Quota calls{options.max_calls};
  const Quota request_bytes{options.max_held_request_bytes};
};

struct CallSetting {
  CallSite& site;
  std::string_view method;
  grpc::CallbackServerContext& context;
};

// Work runs on a worker; all else runs on the site's loop.
template <typename Request, typename Response>
class RpcCall : public grpc::ServerBidiReactor<Request, Response> {
 public:
  explicit RpcCall(const CallSetting& setting)
      : setting_(setting), request_id_(AnswerRequestId(setting.context)) {}

  // The call frees itself when gRPC has done with it.
  static RpcCall* Start(std::unique_ptr<RpcCall> owner) {
    RpcCall* const call = owner.get();
    call->self_ = std::move(owner);
    call->weak_self_ = call->self_;
    call->Admit();
    return call;
  }

  void OnReadDone(bool ok) final {
    const size_t size = ok ? request_->ByteSizeLong() : 0;
    OnLoop([this, ok, size] {
      if (ended_) return;
      reading_ = false;
      const grpc::Status status = RefusalOf([&] { Queue(ok, size); });
      if (!status.ok()) End(status);
    });
  }

  void OnWriteDone(bool ok) final {
    OnLoop([this, ok] {
      writing_ = false;
      cancelled_ = cancelled_ || !ok;
      Step();
    });
  }

  void OnCancel() final {
    OnLoop([this] {
      cancelled_ = true;
      Step();
    });
  }

  void OnDone() final {
    OnLoop([this] {
      // Or a busy server would hold the timers of all its calls of the last minutes.
      setting_.site.loop.Cancel(read_timer_);
      setting_.site.loop.Cancel(stall_timer_);
      self_.reset();
    });
  }

 protected:
  // What it throws refuses the call.
  virtual void Work(const Request& request) = 0;
  // Whether Work would have to read a tuned model first.
  virtual bool MustRead(const Request& /*request*/) const { return false; }
  // Follows Work, each write and each Wake. It may Write or End, and what it throws ends the call.
  virtual void Advance() = 0;

  // From any thread.
  void Wake() {
    OnLoop([this] { Step(); });
  }

  // Sends `response_`, which must then be left alone until the next Advance.
  void Write() {
    if (num_writes_++ == 0) WatchForStall();
    writing_ = true;
    this->StartWrite(&response_);
  }

  void End(const grpc::Status& status) {
    ended_ = true;
    this->Finish(status);
  }

  Service& service() const { return setting_.site.service; }
  const std::string& request_id() const { return request_id_; }
  bool has_written() const { return num_writes_ > 0; }

  Response response_;

 private:
  // Runs `task` on the loop, unless the call is gone by then.
  template <typename Task>
  TaskLoop::Ticket OnLoop(Task task, std::chrono::milliseconds delay = {}) {
    return setting_.site.loop.Post(
        [weak = weak_self_, task = std::move(task)] {
          if (const auto alive = weak.lock()) task();
        },
        delay);
  }

  // As StatusOf, and the service hears of it.
  template <typename Action>
  grpc::Status RefusalOf(const Action& action) const {
    return StatusOf([&] {
      try {
        action();
      } catch (const Error& error) {
        service().NoteRefusal(error.kind(), request_id_, setting_.method);
        throw;
      }
    });
  }

  void Admit() {
    const GrpcOptions& options = setting_.site.options;
    const grpc::Status status = RefusalOf([&] {
      CheckCallKey(service(), setting_.context);
      if (place_.GrowTo(1)) return;
      throw Error(ErrorKind::kOverloaded, "the server is at its limit of " +
                                              std::to_string(options.max_calls) +
                                              " open calls; try again later");
    });
    if (!status.ok()) {
      OnLoop([this, status] { End(status); });
      return;
    }
    this->StartRead(request_.get());
    read_timer_ = OnLoop(
        [this] {
          if (!reading_ || ended_) return;
          service().NoteRefusal(ErrorKind::kInvalidArgument, request_id_, setting_.method);
          End({grpc::StatusCode::DEADLINE_EXCEEDED, "the request was sent too slowly"});
        },
        options.read_timeout);
  }

  void Queue(bool has_request, size_t size) {
    if (!has_request) {
      throw Error(ErrorKind::kInvalidArgument,
                  "the request is missing, or is no valid " + Request::descriptor()->full_name());
    }
    if (size > kUnmeteredRequestBytes && !charge_->GrowTo(size)) {
      throw Error(ErrorKind::kOverloaded,
                  "too many large requests wait to be read; try again shortly");
    }
    const auto work = [this] { WorkUnlessCancelled(); };
    MustRead(*request_) ? service().PostReading(work) : service().Post(work, size);
  }

  void WorkUnlessCancelled() {
    const grpc::Status status = setting_.context.IsCancelled()
                                    ? grpc::Status::CANCELLED
                                    : RefusalOf([&] { Work(*request_); });
    request_.reset();
    charge_.reset();
    OnLoop([this, status] {
      if (!status.ok()) return End(status);
      worked_ = true;
      Step();
    });
  }

  // Never ends a call that a worker or a write still refers to: each is followed by another step.
  void Step() {
    if (!worked_ || writing_ || ended_) return;
    const grpc::Status status = cancelled_ ? grpc::Status::CANCELLED : StatusOf([&] { Advance(); });
    if (!status.ok()) End(status);
  }

  void WatchForStall() {
    stall_timer_ = OnLoop(
        [this, num_writes_then = num_writes_] {
          if (writing_ && num_writes_ == num_writes_then) return setting_.context.TryCancel();
          WatchForStall();
        },
        setting_.site.options.write_timeout);
  }

  const CallSetting setting_;
  const std::string request_id_;
  Quota::Share place_{setting_.site.calls};
  // These two last until the work is done.
  std::unique_ptr<Request> request_ = std::make_unique<Request>();
  std::unique_ptr<Quota::Share> charge_ =
      std::make_unique<Quota::Share>(setting_.site.request_bytes);
  std::shared_ptr<RpcCall> self_;  // Until gRPC has done with the call.
  std::weak_ptr<RpcCall> weak_self_;
  TaskLoop::Ticket read_timer_;
  TaskLoop::Ticket stall_timer_;
  int64_t num_writes_ = 0;
  bool reading_ = true;
  bool worked_ = false;
  bool writing_ = false;
  bool cancelled_ = false;
  bool ended_ = false;
};

}  // namespace nibble
