// Loads a converted TorchScript model without Python, and teaches it to reproduce its input.
#include <torch/script.h>

#include <exception>
#include <iostream>

namespace {

constexpr int kSteps = 20;
constexpr double kLearningRate = 0.2;

void fine_tune(torch::jit::Module& model) {
  torch::manual_seed(0);
  const torch::Tensor images = torch::randn({4, 3, 32, 32});
  for (int step = 0; step < kSteps; ++step) {
    const torch::Tensor loss = torch::mse_loss(model.forward({images}).toTensor(), images);
    loss.backward();
    std::cout << "loss " << loss.item<double>() << '\n';

    const torch::NoGradGuard no_grad;
    for (const torch::Tensor& parameter : model.parameters()) {
      parameter.sub_(parameter.grad(), kLearningRate);
      parameter.mutable_grad().reset();
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: fine_tune MODEL.pt\n";
    return 2;
  }
  torch::jit::Module model = torch::jit::load(argv[1]);
  fine_tune(model);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
