#include "engine/training/dataset.h"

#include <algorithm>
#include <utility>

#include "engine/base/error.h"
#include "engine/text/user_text.h"
#include "engine/training/example_encoder.h"
#include "engine/training/json_rows.h"

namespace nibble {
namespace {

// The rows that one thing happened to.
class RowTally {
 public:
  explicit RowTally(std::string event) : event_(std::move(event)) {}

  void Add(size_t line) {
    if (++count_ <= kLinesNamed) lines_ += (count_ == 1 ? "" : ", ") + std::to_string(line);
  }

  void Report(size_t num_rows, std::vector<std::string>& warnings) const {
    if (count_ == 0) return;
    warnings.push_back(std::to_string(count_) + " of " + std::to_string(num_rows) + " examples " +
                       event_ + (count_ == 1 ? " (line " : " (lines ") + lines_ +
                       (count_ > kLinesNamed ? ", ...)" : ")"));
  }

 private:
  static constexpr size_t kLinesNamed = 5;

  std::string event_;
  size_t count_ = 0;
  std::string lines_;
};

void RequireAtMost(int64_t count, int64_t limit, const char* things) {
  if (count <= limit) return;
  throw Error(ErrorKind::kInvalidArgument, "the file has more than " + std::to_string(limit) + " " +
                                               things + " by here; use a part of it");
}

class DatasetBuilder {
 public:
  DatasetBuilder(const std::string& max_length, int64_t max_sequences)
      : max_sequences_(max_sequences),
        cut_("cut short at " + max_length),
        crowded_out_("left out, as the prompt alone fills " + max_length),
        unanswered_("left out, for want of an assistant's reply with weight 1") {}

  void Add(training::EncodedExample example, size_t line) {
    ++num_rows_;
    if (example.sequences.empty()) {
      (example.truncated ? crowded_out_ : unanswered_).Add(line);
      return;
    }
    if (example.truncated) cut_.Add(line);
    for (const TrainingSequence& sequence : example.sequences) {
      dataset_.num_tokens += sequence.num_rows();
      dataset_.num_learned_tokens +=
          std::count(sequence.learned.begin(), sequence.learned.end(), true);
    }
    num_sequences_ += std::ssize(example.sequences);
    RequireAtMost(dataset_.num_tokens, kMaxTrainingTokens, "tokens");
    RequireAtMost(num_sequences_, max_sequences_, "sequences");
    dataset_.examples.push_back(std::move(example.sequences));
  }

  Dataset Finish() {
    for (const RowTally* tally : {&cut_, &crowded_out_, &unanswered_}) {
      tally->Report(num_rows_, dataset_.warnings);
    }
    if (!dataset_.examples.empty()) return std::move(dataset_);
    std::string message =
        num_rows_ == 0 ? "the file has no rows" : "there is nothing to learn from";
    for (const std::string& warning : dataset_.warnings) message += "; " + warning;
    throw Error(ErrorKind::kInvalidArgument, message);
  }

 private:
  Dataset dataset_;
  size_t num_rows_ = 0;
  int64_t num_sequences_ = 0;
  int64_t max_sequences_;
  RowTally cut_;
  RowTally crowded_out_;
  RowTally unanswered_;
};

}  // namespace

Dataset LoadDataset(const std::filesystem::path& file, const DatasetFormat& format,
                    const std::stop_token& stop) {
  const std::string text = ReadUserText(file, "the file", kMaxTrainingFileBytes);
  const training::ExampleEncoder encoder(format);
  DatasetBuilder builder("max_length, " + std::to_string(format.max_length) + " tokens",
                         format.max_sequences);
  training::JsonRows rows(text);
  try {
    for (nlohmann::ordered_json row; !stop.stop_requested() && rows.Next(row);) {
      builder.Add(encoder.Encode(training::ReadTranscript(row)), rows.line());
    }
  } catch (const Error& error) {
    throw Error(ErrorKind::kInvalidArgument,
                "line " + std::to_string(rows.line()) + ": " + error.what());
  }
  if (stop.stop_requested()) throw Error(ErrorKind::kUnavailable, "reading the file was stopped");
  return builder.Finish();
}

}  // namespace nibble
