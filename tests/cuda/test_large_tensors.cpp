// Offsets and positions past 32 bits, in views whose few elements lie far apart.
#include "check.h"
#include "runtime.h"
#include "trial.h"

namespace tileconv::test {
namespace {

// Neither a signed nor an unsigned 32-bit offset reaches it. It keeps chunks aligned.
constexpr Index kFar = (Index{1} << 32) + 64;

// Runs a pass of a 2-byte type with one of its strides made long.
void check_far_stride(const Trial& near, Index* (*stride_of)(Problem&), Index stride = kFar) {
  Trial far = near;
  *stride_of(far.problem) = stride;
  far.problem.w.group = far.problem.w.out * far.problem.out_channels;
  Random random(0);
  PassCase values(random, near.problem, near.pass, Values::integers);

  struct Spread {
    Operand& tensor;
    std::vector<Index> offsets;  // In `far`.
    std::shared_ptr<std::byte> memory;

    void move(bool to_device) const {
      for (std::size_t i = 0; i < offsets.size(); ++i) {
        void* host = static_cast<std::uint16_t*>(tensor.data()) + tensor.offsets()[i];
        void* device = memory.get() + 2 * offsets[i];
        transfer(to_device ? device : host, to_device ? host : device, 2);
      }
    }
  };
  const auto spread = [](Operand& tensor, const Shape& shape) {
    Spread result{tensor, {}, {}};
    for_each_index({1, shape.outer_size[0], shape.outer_size[1]}, [&](const Extents& outer) {
      for_each_index(shape.size, [&](const Extents& at) {
        result.offsets.push_back(
            offset_of(outer, {0, shape.outer_stride[0], shape.outer_stride[1]}) +
            offset_of(at, shape.stride));
      });
    });
    result.memory = allocate(2 * (std::ranges::max(result.offsets) + 1));
    result.move(true);
    return result;
  };
  const Spread x = spread(values.x, shape_of_x(far.problem));
  const Spread w = spread(values.w, shape_of_w(far.problem));
  const Spread y = spread(values.y, shape_of_y(far.problem));
  const Spread bias = spread(values.bias, shape_of_bias(values.bias.span()));
  on_device(far.options.architecture, 0, [&] {
    run_pass(far, x.memory.get(), w.memory.get(), y.memory.get(),
             values.has_bias || values.reduces() ? bias.memory.get() : nullptr);
  });
  for (const Spread* tensor : {&x, &w, &y, &bias}) tensor->move(false);
  values.check();
}

// Each stride in turn, of an axis that has two elements: a GPU needs 9 GB for it.
TEST(offsets_hold_past_32_bits) {
  using Stride = Index* (*)(Problem&);
  const std::initializer_list<Stride> of_positions = {
      [](Problem& p) { return &p.x.batch; },    [](Problem& p) { return &p.y.batch; },
      [](Problem& p) { return &p.x.space[0]; }, [](Problem& p) { return &p.y.space[0]; },
      [](Problem& p) { return &p.x.space[2]; }, [](Problem& p) { return &p.y.space[2]; },
      [](Problem& p) { return &p.w.tap[0]; },   [](Problem& p) { return &p.w.tap[2]; }};
  const std::initializer_list<Stride> of_channels = {
      [](Problem& p) { return &p.x.channel; }, [](Problem& p) { return &p.y.channel; },
      [](Problem& p) { return &p.w.in; }, [](Problem& p) { return &p.w.out; }};
  for (const Family family : {Family::direct, Family::depthwise}) {
    for (const Pass pass : kPasses) {
      const auto check_layer = [&](Index groups, Index channels, const auto& strides) {
        const Layer layer{DType::float16, true,     2,         groups,
                          channels,       channels, {2, 1, 2}, {2, 1, 2}};
        const Trial trial{layer.problem(), pass, {architectures().front(), false, family}};
        for (const Stride stride : strides) check_far_stride(trial, stride);
      };
      check_layer(1, 8, of_positions);
      check_layer(1, 2, of_channels);
      check_layer(2, 1, of_channels);
    }
  }
}

// The lean kernels keep strides in an int. They must decline the longer ones, and add up the rest
// in 64 bits.
TEST(lean_kernels_hold_past_32_bits) {
  using Stride = Index* (*)(Problem&);
  const auto check_layer = [](const Layer& layer, Index stride,
                              std::initializer_list<Stride> strides, const char* kernel) {
    for (const Pass pass : kPasses) {
      const Trial trial{layer.problem(), pass, {architectures().front()}};
      for (const Stride stride_of : strides) {
        Problem far = trial.problem;
        *stride_of(far) = stride;
        const std::string reason = cuda::plan(far, pass, trial.options).reason;
        CHECK(reason.find(kernel) != std::string::npos, reason);
        check_far_stride(trial, stride_of, stride);
      }
    }
  };
  const std::initializer_list<Stride> of_images = {[](Problem& p) { return &p.x.batch; },
                                                   [](Problem& p) { return &p.y.batch; }};
  const std::initializer_list<Stride> of_rows = {[](Problem& p) { return &p.x.space[1]; },
                                                 [](Problem& p) { return &p.y.space[1]; }};
  const std::initializer_list<Stride> of_columns = {[](Problem& p) { return &p.x.space[2]; },
                                                    [](Problem& p) { return &p.y.space[2]; }};
  const std::initializer_list<Stride> of_channels = {[](Problem& p) { return &p.x.channel; },
                                                     [](Problem& p) { return &p.y.channel; }};
  const auto layer = [](Index batch, Index groups, Index channels, Index rows, Index columns) {
    return Layer{DType::float16, channels > 1,       batch,    groups, channels,
                 channels,       {1, rows, columns}, {1, 3, 3}};
  };
  check_layer(layer(2, 2, 1, 2, 2), kFar, of_images, "stencil");
  check_layer(layer(34, 2, 1, 2, 2), 1 << 27, of_images, "stencil");
  check_layer(layer(1, 2, 1, 34, 2), 1 << 27, of_rows, "stencil");
  check_layer(layer(1, 4100, 1, 2, 2), 1 << 20, of_channels, "stencil");
  check_layer(layer(1, 1, 1, 2, 66000), 1 << 16, of_columns, "stencil");
  check_layer(layer(2, 1, 8, 2, 2), kFar, of_images, "masks");
  check_layer(layer(1, 1, 8, 130, 2), 1 << 25, of_rows, "masks");
  for (const auto& strides : {of_rows, of_columns, of_channels}) {
    check_layer(layer(1, 2, 1, 2, 2), kFar, strides, "slides");
  }
}

TEST(positions_hold_past_32_bits) {
  Random random(0);
  for (const Family family : {Family::direct, Family::depthwise}) {
    for (const Pass pass : kPasses) {
      for (int a = 0; a < kAxes; ++a) {
        // The first tap lies 2^40 positions into the padding, and then the first output does.
        for (Index Axis::* step : {&Axis::dilation, &Axis::stride}) {
          Problem problem = Layer{.input = {3, 3, 3}, .kernel = {3, 3, 3}}.problem();
          problem.axes[a].*step = problem.axes[a].pad = Index{1} << 40;
          check_trial({problem, pass, {architectures().front(), false, family}}, random,
                      Values::integers);
        }
      }
    }
  }
}

}  // namespace
}  // namespace tileconv::test
