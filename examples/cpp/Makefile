# `make -j2` builds build/prepare and build/conformance from proto/ alone.
PROTO_DIR := ../../proto
PROTOS := $(wildcard $(PROTO_DIR)/ddpm_prep/v1/*.proto)
SERVICES := $(shell grep -l '^service ' $(PROTOS))
STUBS := $(PROTOS:$(PROTO_DIR)/%.proto=build/%.pb.o) \
         $(SERVICES:$(PROTO_DIR)/%.proto=build/%.grpc.pb.o)

CXXFLAGS ?= -O0
COMPILE := $(CXX) -std=c++17 $(CXXFLAGS) -Ibuild $(shell pkg-config --cflags grpc++ protobuf)
LDLIBS := $(shell pkg-config --libs grpc++ protobuf)

.PHONY: all
all: build/prepare build/conformance

build/prepare build/conformance: %: %.o $(STUBS)
	$(CXX) $^ $(LDLIBS) -o $@

build/%.o: %.cc connection.h build/generated
	$(COMPILE) -Wall -c $< -o $@

$(STUBS): %.o: build/generated
	$(COMPILE) -c $*.cc -o $@

build/generated: $(PROTOS)
	mkdir -p build
	protoc -I $(PROTO_DIR) --cpp_out=build --grpc_out=build \
	  --plugin=protoc-gen-grpc=$$(command -v grpc_cpp_plugin) $(PROTOS)
	touch $@
