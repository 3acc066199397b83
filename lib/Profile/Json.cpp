// Writes a profile as JSON, and one of its runs as a trace.

#include "Words.h"

#include "kiln/Session/Json.h"

#include "llvm/ADT/STLExtras.h"

namespace kiln::tools {
using namespace llvm;

static json::Array listNodes(const kiln_launch_info &launch) {
  return json::Array(
      map_range(ArrayRef(launch.nodes, launch.node_count), jsonText));
}

static json::Object toJson(const Profile &profile, const Usage &usage) {
  auto ifMeasured = [&](const json::Value &value) {
    return profile.roofline ? value : nullptr;
  };
  return json::Object{
      {"calls", usage.calls},
      {"ms", usage.seconds * 1e3},
      {"share", profile.getShare(usage)},
      {"flops", usage.flops},
      {"nominal_flops", usage.nominalFlops},
      {"bytes", usage.bytes},
      {"gflops", usage.getGigaflops()},
      {"nominal_gflops", usage.getNominalGigaflops()},
      {"gbps", usage.getGigabytes()},
      {"roofline_ms", ifMeasured(jsonNumber(usage.leastSeconds * 1e3))},
      {"roofline_share", ifMeasured(jsonNumber(usage.getRooflineShare()))},
      {"lost_ms", ifMeasured(jsonNumber(usage.lostSeconds * 1e3))},
      {"bound", ifMeasured(usage.getBound())}};
}

static json::Object toJson(const Profile &profile,
                           const KernelProfile &kernel) {
  json::Array launches;
  for (const LaunchProfile &launch : kernel.launches) {
    json::Object object = toJson(profile, launch.usage);
    object["nodes"] = listNodes(*launch.info);
    launches.push_back(std::move(object));
  }
  json::Object object = toJson(profile, kernel.usage);
  object["name"] = jsonText(kernel.getInfo().kernel);
  object["nodes"] = json::Array(map_range(getNodes(kernel), jsonText));
  object["schedule"] = jsonText(kernel.getInfo().schedule);
  object["launches"] = std::move(launches);
  return object;
}

static json::Object toJson(const Profile &profile,
                           const OperatorProfile &group) {
  json::Object object = toJson(profile, group.usage);
  object["name"] = jsonText(group.name);
  object["kernels"] = json::Array(map_range(group.kernels, [&](size_t index) {
    return jsonText(profile.kernels[index].getInfo().kernel);
  }));
  return object;
}

static json::Value toJson(const Roofline &roofline) {
  json::Array bandwidths;
  for (auto [bytes, bandwidth] : roofline.bandwidths)
    bandwidths.push_back(json::Object{{"working_set_bytes", bytes},
                                      {"gbps", jsonNumber(bandwidth * 1e-9)}});
  return json::Object{{"gflops", jsonNumber(roofline.flopsPerSecond * 1e-9)},
                      {"bandwidths", std::move(bandwidths)}};
}

json::Object Profile::getJson() const {
  auto convert = [&](const auto &part) -> json::Value {
    return toJson(*this, part);
  };
  return json::Object{{"model", jsonText(model)},
                      {"entry", jsonText(entry->name)},
                      {"device", device},
                      {"threads", threads},
                      {"runs", runs},
                      {"median_ms", runSeconds * 1e3},
                      {"roofline", roofline ? toJson(*roofline) : nullptr},
                      {"total", convert(total)},
                      {"operators", json::Array(map_range(operators, convert))},
                      {"kernels", json::Array(map_range(kernels, convert))}};
}

void Profile::printTrace(raw_ostream &os) const {
  json::OStream out(os);
  auto printEvents = [&] {
    out.value(json::Object{{"name", "process_name"},
                           {"ph", "M"},
                           {"pid", 1},
                           {"args", json::Object{{"name", jsonText(model)}}}});
    for (const LaunchEvent &event : typicalRun) {
      const kiln_launch_info &info = entry->launches[event.launch];
      const kiln_launch_state &state = event.state;
      json::Object details{{"nodes", listNodes(info)},
                           {"schedule", jsonText(info.schedule)},
                           {"flops", state.flops},
                           {"bytes", state.weight_bytes + state.input_bytes +
                                         state.result_bytes}};
      out.value(json::Object{{"name", jsonText(info.kernel)},
                             {"ph", "X"},
                             {"pid", 1},
                             {"tid", 1},
                             {"ts", event.startSeconds * 1e6},
                             {"dur", event.seconds * 1e6},
                             {"args", std::move(details)}});
    }
  };
  out.object([&] { out.attributeArray("traceEvents", printEvents); });
  os << "\n";
}

} // namespace kiln::tools
