// The other half of deepspeed_files.py: reads `count` f16 values from one tensor file, and writes
// them to another. Usage: deepspeed-files FROM TO --count N --alignment N
#include <spillway/swap/async_swapper.hpp>

#include "common/arguments.hpp"

using namespace spillway;

int main(int argc, char** argv) {
  return cli::run(argc, argv, "deepspeed-files", "", [](std::span<const std::string_view> words) {
    const cli::Arguments arguments(words, {"--count", "--alignment"}, {}, 2);
    const TensorFileOptions options{arguments.number<std::int64_t>("--alignment", 1)};
    std::vector<std::uint16_t> values(arguments.number<std::size_t>("--count", 0));
    const TensorView view(values.data(), DType::f16, {values.size()});
    const std::vector<std::filesystem::path> paths{arguments.words().at(0),
                                                   arguments.words().at(1)};
    AsyncSwapper<> swapper({});
    swapper.wait(swapper.swap_in_files(std::span(paths).first(1), std::array{view}, options));
    swapper.wait(swapper.swap_out_files(std::span(paths).last(1), std::array{ConstTensorView(view)},
                                        options));
  });
}
