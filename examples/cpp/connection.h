// A stock stub for $DDPM_PREP_ADDRESS, and the context that each call needs.
#pragma once

#include <grpcpp/grpcpp.h>

#include <chrono>
#include <cstdlib>
#include <memory>
#include <string>

#include "ddpm_prep/v1/prep.grpc.pb.h"

namespace v1 = ddpm_prep::v1;

inline std::unique_ptr<v1::PrepService::Stub> Connect() {
  const char* address = std::getenv("DDPM_PREP_ADDRESS");
  return v1::PrepService::NewStub(grpc::CreateChannel(address ? address : "127.0.0.1:50051",
                                                      grpc::InsecureChannelCredentials()));
}

// A deadline, and the token if there is one. A context serves one call.
inline std::unique_ptr<grpc::ClientContext> NewContext() {
  auto context = std::make_unique<grpc::ClientContext>();
  context->set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(60));
  if (const char* token = std::getenv("DDPM_PREP_TOKEN")) {
    context->AddMetadata("authorization", std::string("Bearer ") + token);
  }
  return context;
}
