#include "trial.h"

#include <cstdlib>

#include "runtime.h"

namespace tileconv::test {
namespace {

// It is misaligned as the tensor is, and ends where the tensor does.
class DeviceCopy {
 public:
  DeviceCopy(GuardedTensor& tensor, DType dtype)
      : origin_(-tensor.lowest() * element_bytes(dtype)),
        host_(static_cast<std::byte*>(tensor.data()) - origin_),
        bytes_(tensor.span() * element_bytes(dtype)),
        skipped_(reinterpret_cast<std::uintptr_t>(host_) % 16),
        device_(allocate(skipped_ + bytes_)) {
    transfer(device_.get() + skipped_, host_, bytes_);
  }

  // Null without elements, as in torch.
  void* data() const { return bytes_ == 0 ? nullptr : device_.get() + skipped_ + origin_; }
  void copy_back() const { transfer(host_, device_.get() + skipped_, bytes_); }

 private:
  Index origin_;
  std::byte* host_;
  std::size_t bytes_, skipped_;
  std::shared_ptr<std::byte> device_;
};

// Its scratch lives until it asks for the next piece, the least that Options promises.
cuda::Options with_scratch(cuda::Options options) {
  if (options.allocate) return options;
  options.allocate = [scratch = std::shared_ptr<std::byte>()](Index bytes) mutable {
    scratch = allocate(bytes);
    return scratch.get();
  };
  return options;
}

void run_case(const Trial& trial, PassCase& values, int schedule) {
  values.result().clear();
  if (values.reduces()) values.bias.clear();
  const DType dtype = trial.problem.dtype;
  const DeviceCopy x(values.x, dtype), w(values.w, dtype), y(values.y, dtype);
  const DeviceCopy bias(values.bias, dtype);
  on_device(trial.options.architecture, schedule, [&] {
    run_pass(trial, x.data(), w.data(), y.data(), values.has_bias ? bias.data() : nullptr);
    if (values.reduces() && !values.has_bias) {
      cuda::bias_gradient(trial.problem, y.data(), bias.data(), with_scratch(trial.options));
    }
  });
  for (const DeviceCopy* tensor : {&x, &w, &y, &bias}) tensor->copy_back();
}

ActivationStrides dense_strides(Index channels, const Extents& size, bool channels_last) {
  const Index step = channels_last ? channels : 1;
  return {.batch = channels * volume(size),
          .channel = channels_last ? 1 : volume(size),
          .space = {size[1] * size[2] * step, size[2] * step, step}};
}

}  // namespace

std::string describe(const Trial& trial) {
  const Plan plan = cuda::plan(trial.problem, trial.pass, trial.options);
  return "pass " + std::to_string(static_cast<int>(trial.pass)) + " on sm_" +
         std::to_string(trial.options.architecture) + ", " + plan.reason + ", " + plan.tiles +
         "\n" + describe(trial.problem);
}

void run_pass(const Trial& trial, void* x, void* w, void* y, void* bias) {
  const cuda::Options options = with_scratch(trial.options);
  switch (trial.pass) {
    case Pass::forward:
      return cuda::forward(trial.problem, x, w, bias, y, options);
    case Pass::input_gradient:
      return cuda::input_gradient(trial.problem, y, w, bias, x, options);
    default:
      return cuda::weight_gradient(trial.problem, x, y, w, bias, options);
  }
}

void for_each_launch(Trial trial, const std::function<void(const cuda::Launch&)>& visit) {
  const auto region = [](std::uintptr_t number) { return reinterpret_cast<void*>(number << 40); };
  trial.options.allocate = [&](Index) { return region(5); };
  trial.options.intercept = [&](const cuda::Launch& launch) { return visit(launch), true; };
  run_pass(trial, region(1), region(2), region(3),
           trial.pass == Pass::input_gradient ? nullptr : region(4));
}

std::uint64_t seed() {
  const char* given = std::getenv("TILECONV_TEST_SEED");
  return given != nullptr ? std::stoull(given) : 0;
}

void check_trial(const Trial& trial, Random& random, Values values, int schedules) try {
  PassCase subject(random, trial.problem, trial.pass, values);
  const auto bits = [&] { return std::pair(subject.result().snapshot(), subject.bias.snapshot()); };
  const auto first = static_cast<int>(random.between(0, kSchedules - 1));
  run_case(trial, subject, first);
  for (int schedule = first + 1; schedule < first + schedules; ++schedule) {
    const auto earlier = bits();
    run_case(trial, subject, schedule);
    if (bits() != earlier) throw std::runtime_error("the bits depend on the order of threads");
  }
  subject.check(false, trial.problem.dtype == DType::float32 && trial.options.allow_tf32);
} catch (const std::runtime_error& error) {
  throw std::runtime_error(error.what() + ("\n" + describe(trial)));
}

Problem Layer::problem() const {
  Problem result{.dtype = dtype,
                 .batch = batch,
                 .groups = groups,
                 .in_channels = in_channels,
                 .out_channels = out_channels};
  for (int a = 0; a < kAxes; ++a) {
    result.axes[a] = {.input = input[a],
                      .output = ceil_div(input[a], stride),
                      .kernel = kernel[a],
                      .stride = input[a] > 1 || kernel[a] > 1 ? stride : 1,
                      .dilation = kernel[a] > 1 ? dilation : 1,
                      .pad = (kernel[a] - 1) * dilation / 2};
    if (Axis& axis = result.axes[a]; pad && kernel[a] > 1) {
      axis.pad = *pad;
      axis.output =
          floor_div(input[a] + 2 * *pad - (kernel[a] - 1) * dilation - 1, axis.stride) + 1;
    }
  }
  result.x = dense_strides(groups * in_channels, input, channels_last);
  result.y = dense_strides(groups * out_channels, result.extents(&Axis::output), channels_last);
  const ActivationStrides w = dense_strides(in_channels, kernel, channels_last);
  result.w = {w.batch * out_channels, w.batch, w.channel, w.space};
  return result;
}

}  // namespace tileconv::test
