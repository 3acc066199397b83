// The C API of the Kiln runtime: load a compiled model and run it.
//
// A model may be shared by any number of threads. A context holds what a run
// changes, and serves one thread at a time:
//
//   kiln_model_load_file("net.kiln", &model);
//   kiln_context_create(model, NULL, &context);
//   kiln_context_set_inputs(context, /*entry=*/0, inputs, input_count);
//   kiln_context_get_output(context, 0, &output, &bytes);  // to allocate
//   kiln_context_run(context, buffers, output_count);
//
// Strings and arrays in a `*_info` struct live as long as their model.

#pragma once

// NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size)

#include <stddef.h>
#include <stdint.h>

#define KILN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

//===----------------------------------------------------------------------===//
// Errors and element types
//===----------------------------------------------------------------------===//

typedef enum kiln_status {
  KILN_OK = 0,
  /// A null pointer, or a name, type, shape or size that the model refuses.
  KILN_INVALID_ARGUMENT = 1,
  /// The system refused to open, read or map something.
  KILN_SYSTEM_ERROR = 2,
  /// The file is empty, cut short, damaged or no Kiln artifact at all.
  KILN_BAD_ARTIFACT = 3,
  /// The artifact needs another CPU, GPU, driver or version of the runtime.
  KILN_UNSUPPORTED = 4,
  KILN_OUT_OF_MEMORY = 5,
  /// The CUDA driver or the emulator reported a fault.
  KILN_DEVICE_ERROR = 6,
  /// kiln_context_cancel stopped the run.
  KILN_CANCELLED = 7,
} kiln_status;

/// Describes the calling thread's latest failure. Valid until its next one.
KILN_API const char *kiln_last_error(void);

typedef enum kiln_dtype {
  KILN_F64 = 0,
  KILN_F32 = 1,
  KILN_F16 = 2,
  KILN_BF16 = 3,
  /// One byte that holds 0 or 1.
  KILN_BOOL = 4,
  KILN_I8 = 5,
  KILN_I16 = 6,
  KILN_I32 = 7,
  KILN_I64 = 8,
  KILN_U8 = 9,
  KILN_U16 = 10,
  KILN_U32 = 11,
  KILN_U64 = 12,
  /// Each of the rest takes one byte. Those of fewer bits lie in its lowest;
  /// the other bits are ignored in an input, and are 0 in an output.
  KILN_F8E4M3FN = 13,
  KILN_F8E4M3FNUZ = 14,
  KILN_F8E5M2 = 15,
  KILN_F8E5M2FNUZ = 16,
  KILN_F8E8M0 = 17,
  KILN_F6E2M3 = 18,
  KILN_F6E3M2 = 19,
  KILN_F4E2M1 = 20,
  KILN_I4 = 21,
  KILN_I2 = 22,
  KILN_U4 = 23,
  KILN_U2 = 24,
} kiln_dtype;

/// "f32", "bool", "u8" and so on; null for a value that is no element type.
KILN_API const char *kiln_dtype_name(kiln_dtype dtype);

/// The bytes of one element; 0 for a value that is no element type.
KILN_API size_t kiln_dtype_size(kiln_dtype dtype);

//===----------------------------------------------------------------------===//
// Models
//===----------------------------------------------------------------------===//

typedef struct kiln_model kiln_model;

/// Reads the file into the model's own memory and compares its checksums, on
/// all cores. An artifact is native code: load only those you trust.
KILN_API kiln_status kiln_model_load_file(const char *path, kiln_model **model);

/// The same for the whole of an open file. The caller may then close `fd`. A
/// memfd that is sealed against writing and shrinking is shared, not copied.
KILN_API kiln_status kiln_model_load_fd(int fd, kiln_model **model);

/// Copies the artifact, so the caller may then free `data`.
KILN_API kiln_status kiln_model_load_memory(const void *data, size_t size,
                                            kiln_model **model);

/// The same on `device`: "cpu", "cuda", "cuda:N", "emulator" or a plug-in's.
/// Null, as in the functions above, follows the artifact's first target: "cuda"
/// for a GPU and "cpu" for a CPU. No device ever stands in for another.
KILN_API kiln_status kiln_model_load_file_on(const char *path,
                                             const char *device,
                                             kiln_model **model);
KILN_API kiln_status kiln_model_load_fd_on(int fd, const char *device,
                                           kiln_model **model);
KILN_API kiln_status kiln_model_load_memory_on(const void *data, size_t size,
                                               const char *device,
                                               kiln_model **model);

/// Like kiln_model_load_memory_on, but copies nothing. `data` must be aligned
/// to 64 bytes, and stay unchanged while the model or any of its contexts
/// lives.
KILN_API kiln_status kiln_model_load_in_place(const void *data, size_t size,
                                              const char *device,
                                              kiln_model **model);

/// Like the functions that load, but these leave the weights in the file, where
/// processes share them, and do not check them. While the model lives, replace
/// the file only by renaming another over it.
KILN_API kiln_status kiln_model_map_file(const char *path, const char *device,
                                         kiln_model **model);
KILN_API kiln_status kiln_model_map_fd(int fd, const char *device,
                                       kiln_model **model);

/// Compares the checksum of the weights, which mapping and inspecting leave
/// out.
KILN_API kiln_status kiln_model_verify_weights(const kiln_model *model);

/// Adds the devices of the driver plug-in at `path`, for the rest of the
/// process. Loading one again does nothing.
KILN_API kiln_status kiln_driver_load(const char *path);

/// Checks only the spelling, and not that this machine has the device.
KILN_API kiln_status kiln_device_check_name(const char *device);

/// Like the functions that map, but these accept an artifact for any target
/// and load no code. The model can be asked about itself, and can have no
/// context.
KILN_API kiln_status kiln_model_inspect_file(const char *path,
                                             kiln_model **model);
KILN_API kiln_status kiln_model_inspect_fd(int fd, kiln_model **model);

/// Contexts keep what they need of their model, so the two may be destroyed in
/// either order. Accepts null.
KILN_API void kiln_model_destroy(kiln_model *model);

/// The code for one target.
typedef struct kiln_variant_info {
  /// As in `--target`, but never "native".
  const char *target;
  /// The architecture, LLVM CPU name and comma-separated required features.
  const char *arch;
  const char *cpu;
  const char *features;
  size_t code_bytes;
  /// Nonzero if the model's device can run it. An inspected model asks only the
  /// CPU, and has 0 here for any other kind of code.
  int runnable;
} kiln_variant_info;

typedef struct kiln_model_info {
  uint32_t format_version;
  const char *compiler_version;
  /// Best first.
  const kiln_variant_info *variants;
  size_t variant_count;
  /// The first runnable variant, which the entry points belong to. An inspected
  /// model gives its first if that is not for a CPU, or if none is runnable.
  const kiln_variant_info *variant;
  size_t weight_bytes;
  size_t entry_count;
  /// The whole artifact. Writing these bytes to a file saves the model.
  const void *file_data;
  size_t file_bytes;
  /// "cpu", "cuda:N", "emulator" or a plug-in's; "" for an inspected model.
  const char *device;
  /// The kind of each variant's code: "cpu", "ptx" or a plug-in's.
  const char *const *code_kinds;
} kiln_model_info;

/// A size that is not known until inputs are set, or until the run.
#define KILN_DYNAMIC (-1)

typedef struct kiln_tensor_info {
  const char *name;
  kiln_dtype dtype;
  size_t rank;
  /// Each size, or KILN_DYNAMIC.
  const int64_t *dims;
  /// The symbol of each dimension ("batch"), or "" where it has none.
  const char *const *dim_names;
  /// Nonzero for an output whose shape depends on the values of the inputs.
  int data_dependent;
} kiln_tensor_info;

typedef struct kiln_launch_info {
  const char *kernel;
  /// The names, in the source model, of the nodes that this launch computes.
  const char *const *nodes;
  size_t node_count;
  /// The kernel's schedule as text, or "".
  const char *schedule;
} kiln_launch_info;

typedef struct kiln_entry_info {
  const char *name;
  const kiln_tensor_info *inputs;
  size_t input_count;
  const kiln_tensor_info *outputs;
  size_t output_count;
  /// In program order.
  const kiln_launch_info *launches;
  size_t launch_count;
  /// The states that a context keeps for it between runs.
  size_t state_count;
  /// Nonzero if it draws random numbers.
  int is_random;
} kiln_entry_info;

/// Null if `model` is null.
KILN_API const kiln_model_info *kiln_model_get_info(const kiln_model *model);

/// Null if `model` is null or has no such entry point.
KILN_API const kiln_entry_info *kiln_model_get_entry(const kiln_model *model,
                                                     size_t entry);

/// The text that the model's source stored under `name`, or null if there is
/// none. It lives as long as the model.
KILN_API const char *kiln_model_get_property(const kiln_model *model,
                                             const char *name);

/// Starts the model's random numbers afresh. They depend on the seed, which is
/// at first the file's, and on how many runs have drawn since it was set, in
/// all contexts together. Any thread may call these two at any time.
KILN_API kiln_status kiln_model_set_seed(kiln_model *model, uint64_t seed);

/// 0 if `model` is null.
KILN_API uint64_t kiln_model_get_seed(const kiln_model *model);

/// Finds an entry point by name. A null `name` asks for the default one: the
/// only entry point, or else "main".
KILN_API kiln_status kiln_model_find_entry(const kiln_model *model,
                                           const char *name, size_t *entry);

//===----------------------------------------------------------------------===//
// Contexts
//===----------------------------------------------------------------------===//

typedef struct kiln_context kiln_context;

typedef enum kiln_context_flag {
  /// Inputs and outputs are in the memory of the model's device, and on a GPU
  /// are aligned to 16 bytes. A CUDA run then copies nothing, and returns once
  /// its work is on the stream. Without this flag they are in the host's
  /// memory, and a run returns when its outputs are there.
  KILN_DEVICE_TENSORS = 1,
  /// Launches each kernel by itself, and never replays a CUDA graph.
  KILN_NO_GRAPHS = 2,
} kiln_context_flag;

/// Zero every field that you do not set.
typedef struct kiln_context_options {
  /// sizeof(kiln_context_options), which lets the struct grow.
  size_t size;
  /// Threads per run, the caller included; 0 means kiln_default_threads().
  int threads;
  /// A sum of kiln_context_flag values.
  uint64_t flags;
} kiln_context_options;

/// The CPUs that this process may use, given its affinity and cgroup quota.
KILN_API int kiln_default_threads(void);

/// `options` may be null.
KILN_API kiln_status kiln_context_create(const kiln_model *model,
                                         const kiln_context_options *options,
                                         kiln_context **context);

/// Waits for the context's work. Accepts null.
KILN_API void kiln_context_destroy(kiln_context *context);

/// Sets the model's state, which the context keeps between runs, to its initial
/// value. Each tensor of it whose first dimension is dynamic gets `rows` of
/// zeros; it had none. Inputs must be set again. On the CPU, pages of zeros
/// take memory only once used.
KILN_API kiln_status kiln_context_reset_state(kiln_context *context,
                                              size_t rows);

/// A dense, row-major tensor, aligned to the size of its element.
typedef struct kiln_tensor {
  /// Null matches an input by its position in the array.
  const char *name;
  kiln_dtype dtype;
  size_t rank;
  const int64_t *dims;
  const void *data;
} kiln_tensor;

/// Checks every input of entry point `entry` and computes the output shapes.
/// Only the `data` pointers are kept, and runs read through them until inputs
/// are set again. They may be null if only shapes are wanted.
KILN_API kiln_status kiln_context_set_inputs(kiln_context *context,
                                             size_t entry,
                                             const kiln_tensor *inputs,
                                             size_t count);

/// Describes output `index` for the current inputs; `bytes` may be null.
/// `output->data` is where the last run on these inputs left it, or null.
/// Before that run, a data-dependent output has KILN_DYNAMIC sizes and 0 bytes.
/// The context's part of the answer is valid until its next inputs or run.
KILN_API kiln_status kiln_context_get_output(const kiln_context *context,
                                             size_t index, kiln_tensor *output,
                                             size_t *bytes);

/// Memory for one output. It must not overlap an input or another output.
typedef struct kiln_buffer {
  void *data;
  size_t bytes;
} kiln_buffer;

/// Runs on the current inputs, with one buffer per output, in order. The buffer
/// of a data-dependent output is ignored: the context owns that memory, and
/// kiln_context_get_output finds it after the run.
KILN_API kiln_status kiln_context_run(kiln_context *context,
                                      const kiln_buffer *outputs, size_t count);

/// Runs, waits, and gives the seconds that the device took between receiving
/// the inputs and returning the outputs. CUDA events measure them on a GPU. The
/// emulator refuses, as does a context with a launch hook.
KILN_API kiln_status kiln_context_run_timed(kiln_context *context,
                                            const kiln_buffer *outputs,
                                            size_t count, double *seconds);

/// Stops the context's run, or its next one if none is in progress. That run
/// uses up the request, and returns KILN_CANCELLED once the tasks that it has
/// begun are done. Its outputs are undefined, and the context stays usable.
/// Any thread may call this while the context lives, and so may a signal
/// handler. Accepts null.
KILN_API void kiln_context_cancel(kiln_context *context);

/// Drops a request that came too late for the run that it was meant for. Call
/// it between runs. Accepts null.
KILN_API void kiln_context_clear_cancel(kiln_context *context);

/// Called between tasks on the running thread, about every 100 ms of a run, so
/// never for a short one. Of the context's functions it may call only
/// kiln_context_cancel.
typedef void (*kiln_poll_hook)(void *user_data);

/// A null `hook` turns polling off again.
KILN_API kiln_status kiln_context_set_poll_hook(kiln_context *context,
                                                kiln_poll_hook hook,
                                                void *user_data);

/// Puts later work on `stream`, a CUstream or cudaStream_t of the GPU's primary
/// context, behind all earlier work of this context. Null is CUDA's default
/// stream. Until this is called, a context uses a stream of its own.
KILN_API kiln_status kiln_context_set_stream(kiln_context *context,
                                             void *stream);

/// Waits until the device has finished this context's work.
KILN_API kiln_status kiln_context_synchronize(kiln_context *context);

/// Copies from the device's memory, after this context's earlier work. The
/// first writes to the host and waits. The second writes to the device, and
/// does not wait.
KILN_API kiln_status kiln_context_read(kiln_context *context, void *to,
                                       const void *from, size_t bytes);
KILN_API kiln_status kiln_context_copy(kiln_context *context, void *to,
                                       const void *from, size_t bytes);

/// The bytes of intermediate tensors planned for the current inputs, or 0.
KILN_API size_t kiln_context_arena_bytes(const kiln_context *context);

/// The threads that a run uses, the caller included.
KILN_API int kiln_context_threads(const kiln_context *context);

/// Called on the running thread after each launch that had work to do, with its
/// index in kiln_entry_info::launches and its times on the monotonic clock.
/// On a GPU, each launch is then waited for, and CUDA events give its length.
typedef void (*kiln_launch_hook)(void *user_data, size_t launch,
                                 int64_t start_ns, int64_t end_ns);

/// A null `hook` turns timing off again.
KILN_API kiln_status kiln_context_set_launch_hook(kiln_context *context,
                                                  kiln_launch_hook hook,
                                                  void *user_data);

/// What a launch did, at the sizes that it had.
typedef struct kiln_launch_state {
  /// Floating-point operations, of which a multiply-add is two.
  int64_t flops;
  /// The same by the model's definition, which is more where Winograd's
  /// algorithm or a causal mask saves some.
  int64_t nominal_flops;
  /// Each element counts once, however often it is read.
  int64_t weight_bytes;
  int64_t input_bytes;
  int64_t result_bytes;
  /// The launch's last result, in the device's memory.
  const void *result;
} kiln_launch_state;

/// Describes the launch that has just ended. Call it only from a launch hook.
KILN_API kiln_status kiln_context_get_launch_state(const kiln_context *context,
                                                   kiln_launch_state *state);

/// Calls `body(work, i)` once for each `i` from 0 to `count - 1`, on any
/// threads and in any order, and returns when every call has.
typedef void (*kiln_parallel_loop)(void *user_data, int count,
                                   void (*body)(void *work, int i), void *work);

/// Runs launches through `loop`, so that the context borrows the threads of its
/// host program and starts none. `count` is always kiln_context_threads(). A
/// null `loop` returns to the context's own threads.
KILN_API kiln_status kiln_context_set_parallel_loop(kiln_context *context,
                                                    kiln_parallel_loop loop,
                                                    void *user_data);

#ifdef __cplusplus
}
#endif

// NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size)
