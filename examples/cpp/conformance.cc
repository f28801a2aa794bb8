// Makes the calls that conformance/run.py asks for, through the generated stub.

#include <google/protobuf/util/json_util.h>

#include <iostream>
#include <sstream>
#include <stdexcept>

#include "connection.h"

using Stub = v1::PrepService::Stub;

template <class Request>
Request Parse(const std::string& json) {
  Request request;
  const auto status = google::protobuf::util::JsonStringToMessage(json, &request);
  if (!status.ok()) throw std::invalid_argument(status.ToString());
  return request;
}

void Answer(const grpc::Status& status, const google::protobuf::Message& response) {
  std::string json;
  const auto printed = google::protobuf::util::MessageToJsonString(response, &json);
  if (!printed.ok()) throw std::runtime_error(printed.ToString());
  std::cout << status.error_code() << '\t' << json << '\n';
}

template <class Request, class Response>
void Unary(Stub& stub,
           grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
           std::istream& requests) {
  std::string json;
  std::getline(requests, json);
  Response response;
  Answer((stub.*method)(NewContext().get(), Parse<Request>(json), &response), response);
}

void UploadPieces(Stub& stub, std::istream& requests) {
  const auto context = NewContext();
  v1::UploadPiecesResponse response;
  const auto writer = stub.UploadPieces(context.get(), &response);
  for (std::string json; std::getline(requests, json, '\t');) {
    // A write fails once the server has answered, which it may do early.
    if (!writer->Write(Parse<v1::UploadPiecesRequest>(json))) break;
  }
  writer->WritesDone();
  Answer(writer->Finish(), response);
}

int main() {
  const auto stub = Connect();
  for (std::string line, method; std::getline(std::cin, line);) {
    std::istringstream fields(line);
    std::getline(fields, method, '\t');
    if (method == "Prepare") Unary(*stub, &Stub::Prepare, fields);
    else if (method == "Reconstruct") Unary(*stub, &Stub::Reconstruct, fields);
    else if (method == "Upload") Unary(*stub, &Stub::Upload, fields);
    else if (method == "Draw") Unary(*stub, &Stub::Draw, fields);
    else if (method == "UploadPieces") UploadPieces(*stub, fields);
    else throw std::invalid_argument("unknown method " + method);
  }
}
