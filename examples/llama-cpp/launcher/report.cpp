#include "launcher/report.hpp"

#include <iomanip>
#include <sstream>

#include <nlohmann/json.hpp>

#include <spillway/core/bytes.hpp>

namespace spillway_llama {
namespace {

double hit_rate(const Totals& totals) {
  return static_cast<double>(totals.expert_hits) / static_cast<double>(totals.expert_uses);
}

std::string why_nothing(const Totals& totals) {
  if (totals.refusals + totals.failed_graphs != 0) return "see the cause above";
  if (totals.streamed_bytes != 0) return "a model was loaded, but no pass of it ended";
  if (totals.copied_bytes != 0) return "llama.cpp copied the weights into memory";
  if (totals.device_bytes != 0) return "all weights were on a GPU";
  return "the command loaded no model through a shared libllama. If it ran one, use a build that "
         "is not linked statically (-DBUILD_SHARED_LIBS=ON), and a wrapper that keeps LD_PRELOAD";
}

}  // namespace

std::string summary_of(const Totals& totals) {
  using spillway::format_bytes;
  if (totals.graphs == 0) return "nothing was streamed: " + why_nothing(totals);
  std::ostringstream text;
  text << std::fixed << std::setprecision(1) << "used " << format_bytes(totals.peak_bytes)
       << " of a budget of " << format_bytes(totals.largest_budget_bytes);
  if (totals.last_budget_bytes < totals.largest_budget_bytes) {
    text << ", which shrank to " << format_bytes(totals.last_budget_bytes);
  }
  text << "; read " << format_bytes(totals.bytes_read) << " and waited " << totals.stall_seconds
       << " s for the drive";
  if (totals.expert_uses != 0)
    text << "; " << 100 * hit_rate(totals) << "% of experts were in memory";
  if (totals.failed_graphs != 0) text << "; failed passes: " << totals.failed_graphs;
  return text.str();
}

std::string json_of(const Totals& totals) {
  using Json = nlohmann::ordered_json;
  const Json json{{"budget_bytes", totals.largest_budget_bytes},
                  {"final_budget_bytes", totals.last_budget_bytes},
                  {"peak_bytes", totals.peak_bytes},
                  {"bytes_read", totals.bytes_read},
                  {"stall_seconds", totals.stall_seconds},
                  {"expert_uses", totals.expert_uses},
                  {"expert_hits", totals.expert_hits},
                  {"expert_hit_rate", totals.expert_uses == 0 ? Json() : Json(hit_rate(totals))},
                  {"streamed_weight_bytes", totals.streamed_bytes},
                  {"copied_weight_bytes", totals.copied_bytes},
                  {"gpu_weight_bytes", totals.device_bytes},
                  {"passes", totals.graphs},
                  {"failed_passes", totals.failed_graphs}};
  return json.dump(2) + '\n';
}

}  // namespace spillway_llama
