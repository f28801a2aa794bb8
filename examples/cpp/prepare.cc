// Noises one 2x2 image, and reconstructs it from a perfect prediction and from a blank one.

#include <cstring>
#include <iostream>
#include <vector>

#include "connection.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensor data is little-endian");

void Fill(v1::Tensor* tensor, const std::vector<float>& elements) {
  tensor->set_dtype(v1::D_TYPE_FLOAT32);
  for (int size : {1, 1, 2, 2}) tensor->add_shape(size);
  tensor->set_data(elements.data(), elements.size() * sizeof(float));
}

void Print(const std::string& name, const v1::Tensor& tensor) {
  // A copy, because protobuf does not promise to align bytes for floats.
  std::vector<float> elements(tensor.data().size() / sizeof(float));
  std::memcpy(elements.data(), tensor.data().data(), tensor.data().size());
  std::cout << name;
  for (float element : elements) std::cout << ' ' << element;
  std::cout << '\n';
}

int main() {
  const std::vector<float> noise = {0.5, -1, 2, 0.25};
  v1::PrepareRequest request;
  Fill(request.mutable_images(), {-1, -0.5, 0.5, 1});
  Fill(request.mutable_noise(), noise);
  Fill(request.mutable_source_prediction(), noise);
  Fill(request.mutable_adapted_prediction(), {0, 0, 0, 0});
  request.add_alpha_bar_t(0.64);

  v1::PrepareResponse response;
  const grpc::Status status = Connect()->Prepare(NewContext().get(), request, &response);
  if (!status.ok()) {
    std::cerr << "status " << status.error_code() << ": " << status.error_message() << '\n';
    return 1;
  }
  Print("x_t", response.batch().x_t());
  Print("source_x0_hat", response.batch().source_x0_hat());
  Print("adapted_x0_hat", response.batch().adapted_x0_hat());
}
