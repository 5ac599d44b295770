// The other half of deepspeed_files.py: reads `count` f16 values from one tensor file, and writes
// them to another. Usage: deepspeed-files FROM TO --count N --alignment N
#include <spillway/swap/async_swapper.hpp>

#include "common/command_line.hpp"

using namespace spillway;

int main(int argc, char** argv) {
  return cli::run("deepspeed-files", "Copies a tensor file.", [&](CLI::App& app) {
    std::vector<std::string> names;
    std::size_t count = 0;
    TensorFileOptions options;
    app.add_option("FILES", names, "from, and to")->expected(2)->required();
    app.add_option("--count", count)->required();
    app.add_option("--alignment", options.alignment_elements)->required();
    app.parse(argc, argv);
    std::vector<std::uint16_t> values(count);
    const TensorView view(values.data(), DType::f16, {values.size()});
    const std::vector<std::filesystem::path> paths(names.begin(), names.end());
    AsyncSwapper<> swapper({});
    swapper.wait(swapper.swap_in_files(std::span(paths).first(1), std::array{view}, options));
    swapper.wait(swapper.swap_out_files(std::span(paths).last(1), std::array{ConstTensorView(view)},
                                        options));
  });
}
