// Runs a model on the tensors that arrive on standard input, so that tests can
// drive a runtime that is built for another architecture and emulated.
//
// A request and a reply are each a count and then that many tensors, where a
// tensor is its name, type, rank, sizes and elements. A number is an int64, and
// a name is its length and its bytes. A reply of -1 is followed by a message.

#include "kiln/Runtime/kiln.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace {

/// Ends at a page that cannot be touched, so that an access past it crashes.
class GuardedBuffer {
public:
  explicit GuardedBuffer(size_t bytes) {
    size_t page = sysconf(_SC_PAGESIZE);
    size_t usable = (bytes + page - 1) / page * page;
    mapped = usable + page;
    start = static_cast<char *>(mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (start == MAP_FAILED || mprotect(start + usable, page, PROT_NONE) != 0)
      std::abort();
    data = start + usable - bytes;
  }
  GuardedBuffer(const GuardedBuffer &) = delete;
  ~GuardedBuffer() { munmap(start, mapped); }

  char *data;

private:
  char *start;
  size_t mapped;
};

void receive(void *data, size_t bytes) {
  if (std::fread(data, 1, bytes, stdin) != bytes)
    std::exit(0);
}

int64_t receiveNumber() {
  int64_t number = 0;
  receive(&number, sizeof(number));
  return number;
}

void sendNumber(int64_t number) {
  std::fwrite(&number, sizeof(number), 1, stdout);
}

void sendText(std::string_view text) {
  sendNumber(text.size());
  std::fwrite(text.data(), 1, text.size(), stdout);
}

class Request {
public:
  Request() : inputs(receiveNumber()) {
    for (kiln_tensor &input : inputs) {
      std::string &name = names.emplace_back(receiveNumber(), '\0');
      receive(name.data(), name.size());
      auto dtype = static_cast<kiln_dtype>(receiveNumber());
      std::vector<int64_t> &dims = shapes.emplace_back(receiveNumber());
      size_t bytes = kiln_dtype_size(dtype);
      for (int64_t &dim : dims)
        bytes *= dim = receiveNumber();
      char *data = memory.emplace_back(bytes).data;
      receive(data, bytes);
      input = {name.c_str(), dtype, dims.size(), dims.data(), data};
    }
  }

  kiln_status answer(kiln_context *context, size_t entry, size_t outputCount) {
    if (kiln_status status = kiln_context_set_inputs(
            context, entry, inputs.data(), inputs.size()))
      return status;
    kiln_tensor output;
    size_t bytes = 0;
    std::vector<kiln_buffer> buffers;
    for (size_t i = 0; i < outputCount; ++i) {
      kiln_context_get_output(context, i, &output, &bytes);
      buffers.push_back({memory.emplace_back(bytes).data, bytes});
    }
    if (kiln_status status =
            kiln_context_run(context, buffers.data(), outputCount))
      return status;
    sendNumber(outputCount);
    for (size_t i = 0; i < outputCount; ++i) {
      kiln_context_get_output(context, i, &output, &bytes);
      sendText(output.name);
      sendNumber(output.dtype);
      sendNumber(output.rank);
      for (size_t axis = 0; axis < output.rank; ++axis)
        sendNumber(output.dims[axis]);
      std::fwrite(output.data, 1, bytes, stdout);
    }
    return KILN_OK;
  }

private:
  std::vector<kiln_tensor> inputs;
  std::deque<std::string> names;
  std::deque<std::vector<int64_t>> shapes;
  std::deque<GuardedBuffer> memory;
};

} // namespace

/// Takes a model and a number of threads.
int main(int argc, char **argv) {
  if (argc != 3)
    return 2;
  kiln_model *model = nullptr;
  kiln_context *context = nullptr;
  kiln_context_options options = {sizeof(options), std::stoi(argv[2]), 0};
  size_t entry = 0;
  if (kiln_model_load_file(argv[1], &model) ||
      kiln_model_find_entry(model, nullptr, &entry) ||
      kiln_context_create(model, &options, &context)) {
    std::fprintf(stderr, "%s\n", kiln_last_error());
    return 1;
  }
  size_t outputCount = kiln_model_get_entry(model, entry)->output_count;
  while (std::fflush(stdout) == 0) {
    if (Request().answer(context, entry, outputCount) != KILN_OK) {
      sendNumber(-1);
      sendText(kiln_last_error());
    }
  }
  return 1;
}
