// kvrope's C interface: writing a KV cache in one launch, and attention that reads it in place.
//
// Describe an operation in a `kvrope_op`, and hand it to `kvrope_check`, `kvrope_run`,
// `kvrope_prepare`, `kvrope_prepared_run` or `kvrope_bind`. docs/c.md is the manual, and
// docs/operations.md says what each operation computes.
//
// - Every struct starts with `size`. Set it to the struct's `sizeof`, and zero the fields that you
//   don't use. A program then keeps working with a later library, whose structs are longer.
// - Structs are read during the call and never kept. Handles may be used from any thread, and
//   freed in any order. Freeing null does nothing.
// - A call that fails returns a status other than `KVROPE_OK`. A refused call has changed nothing.

#ifndef KVROPE_H
#define KVROPE_H

#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors ----

typedef int32_t kvrope_status;
enum {
    KVROPE_OK = 0,
    // A pointer is null, a size or a constant is unknown, or a field is not the operation's.
    KVROPE_ERROR_ARGUMENT = -1,
    // A bug in kvrope. Please report the message.
    KVROPE_ERROR_INTERNAL = -2,
    // A tensor's sizes, strides, offset or scale make no view, or it leaves its buffer.
    KVROPE_ERROR_LAYOUT = 1,
    // A config.json gives no rotation.
    KVROPE_ERROR_CONFIG = 2,
    // The region of a set is no view into `dst`.
    KVROPE_ERROR_REGION = 3,
    // An operand's dtype or shape, or a number, doesn't fit the operation.
    KVROPE_ERROR_DTYPE = 4,
    KVROPE_ERROR_SHAPE = 5,
    KVROPE_ERROR_PARAMETER = 6,
    // An argument was given without one that it needs.
    KVROPE_ERROR_MISSING = 7,
    // An output shares a byte with itself or with another operand, or may do so.
    KVROPE_ERROR_SELF_OVERLAP = 8,
    KVROPE_ERROR_OVERLAP = 9,
    KVROPE_ERROR_OVERLAP_UNDECIDED = 10,
    // A device pointer is not aligned for its elements.
    KVROPE_ERROR_MISALIGNED = 11,
    // An output lies in memory that was only lent for reading.
    KVROPE_ERROR_READ_ONLY = 12,
    // A handle belongs to another device, or a call to another back end.
    KVROPE_ERROR_WRONG_DEVICE = 13,
    KVROPE_ERROR_WRONG_BACKEND = 14,
    // An operand that has to be read or written has no memory.
    KVROPE_ERROR_PLACEHOLDER = 15,
    // The operation is not of the kind that was prepared.
    KVROPE_ERROR_NOT_PREPARED = 16,
    // Something is too large. The device still works.
    KVROPE_ERROR_LIMIT = 17,
    KVROPE_ERROR_OUT_OF_MEMORY = 18,
    // This machine or this build lacks the back end or the device.
    KVROPE_ERROR_UNAVAILABLE = 19,
    // The device is gone, or its driver or compiler failed.
    KVROPE_ERROR_DEVICE_LOST = 20,
    KVROPE_ERROR_DRIVER = 21,
    // A string names no dtype, back end or mode.
    KVROPE_ERROR_UNKNOWN_NAME = 22,
    KVROPE_ERROR_CONFLICT = 23,
    // An earlier launch skipped an index past the end. The next wait or read says so, once.
    KVROPE_ERROR_ROW_FAULT = 24,
};

// Why the latest failed call on this thread failed. It stays valid until the next one fails.
const char* kvrope_last_error(void);

// The library's version, such as "0.1.0".
const char* kvrope_version(void);

// ---- Devices ----

typedef int32_t kvrope_backend;
enum {
    KVROPE_BACKEND_ANY = 0,
    KVROPE_BACKEND_CUDA = 1,
    KVROPE_BACKEND_SYCL = 2,
    KVROPE_BACKEND_WGPU = 3,
    KVROPE_BACKEND_CPU = 4,
    KVROPE_BACKEND_REFERENCE = 5,
};

// One GPU or the CPU, with its kernels and a stream of its own.
typedef struct kvrope_device kvrope_device;

// The library fills this in. Look at `size` before reading a field that a later version added.
typedef struct kvrope_device_info {
    uint32_t size;
    kvrope_backend backend;
    // The device's number within its back end, which on CUDA is its ordinal.
    int32_t index;
    // 0 for the CPU, and for a GPU's interface that runs on it.
    uint32_t is_gpu;
    // Bytes, or 0 where the back end doesn't tell.
    uint64_t memory;
    uint64_t largest_buffer;
    const char* backend_name;
    const char* name;
    const char* driver;
} kvrope_device_info;

// Gets a description that is valid until it returns. It must not throw.
typedef void (*kvrope_device_visitor)(const kvrope_device_info* info, void* context);

// Visits each device of `backend`, or of all with `KVROPE_BACKEND_ANY`. If there is none, it fails
// with the reason.
kvrope_status kvrope_list_devices(kvrope_backend backend, kvrope_device_visitor visit,
                                  void* context);

#define KVROPE_BEST_DEVICE (-1)

// Opens device `index` of `backend`, or its best one. `KVROPE_BACKEND_ANY` takes only
// `KVROPE_BEST_DEVICE`. A CUDA device is in the primary context, like the CUDA runtime's streams.
kvrope_status kvrope_device_open(kvrope_backend backend, int32_t index, kvrope_device** device);

// Opens the device and context of a `cudaStream_t` or of a pointer to an in-order `sycl::queue`,
// which becomes the device's own stream. A CUDA stream must outlive all that is made from it here.
kvrope_status kvrope_device_adopt(kvrope_backend backend, void* stream, kvrope_device** device);

// The description is valid as long as the handle is.
kvrope_status kvrope_device_describe(const kvrope_device* device, const kvrope_device_info** info);

typedef int32_t kvrope_option;
enum {
    // CUDA, on by default: a kernel works out its addresses while the one before it finishes.
    KVROPE_OPTION_DEPENDENT_LAUNCH = 1,
    // CUDA, off by default: the next kernel may start before this one has stored anything. That is
    // safe only if every kernel that follows waits for its predecessor before its first read.
    KVROPE_OPTION_EARLY_RELEASE = 2,
};

kvrope_status kvrope_device_set(const kvrope_device* device, kvrope_option option, int32_t value);

void kvrope_device_free(kvrope_device* device);

// ---- Streams ----

// A `stream` argument is this, a `cudaStream_t`, or a pointer to an in-order `sycl::queue`, in the
// device's context. Null is CUDA's default stream, and an error on the other back ends.
#define KVROPE_OWN_STREAM ((void*)(intptr_t)(-1))

// Waits for all that was launched on `stream`.
kvrope_status kvrope_synchronize(const kvrope_device* device, void* stream);

// Waits likewise, then reads and clears the row fault: whether an index past the end was skipped.
kvrope_status kvrope_take_row_fault(const kvrope_device* device, void* stream, uint32_t* raised);

// For an engine that does its own waiting: returns `KVROPE_ERROR_ROW_FAULT`, once, if a launch that
// has finished raised it. It waits for nothing, so call it in each step, also during a capture.
kvrope_status kvrope_check_row_fault(const kvrope_device* device);

// ---- Memory ----

// Memory that kvrope allocates. wgpu needs it; the other back ends take your pointers as well.
typedef struct kvrope_buffer kvrope_buffer;

// The bytes start as zeros.
kvrope_status kvrope_buffer_allocate(const kvrope_device* device, uint64_t bytes,
                                     kvrope_buffer** buffer);

// These two follow the work on the device's own stream, and are done with `data` when they return.
kvrope_status kvrope_buffer_write(const kvrope_buffer* buffer, uint64_t offset, const void* data,
                                  uint64_t bytes);
kvrope_status kvrope_buffer_read(const kvrope_buffer* buffer, uint64_t offset, void* data,
                                 uint64_t bytes);

// The device pointer to the first byte, on CUDA and SYCL.
kvrope_status kvrope_buffer_address(const kvrope_buffer* buffer, void** address);

// The memory goes after the work on the device's own stream. Wait for other streams first.
void kvrope_buffer_free(kvrope_buffer* buffer);

// ---- Tensors ----

typedef int32_t kvrope_dtype;
enum {
    KVROPE_F32 = 1,
    KVROPE_F16 = 2,
    KVROPE_BF16 = 3,
    KVROPE_F8E4M3 = 4,
    KVROPE_F8E5M2 = 5,
    KVROPE_Q8_0 = 6,
    KVROPE_Q4_0 = 7,
    KVROPE_Q4_1 = 8,
    KVROPE_Q5_0 = 9,
    KVROPE_Q5_1 = 10,
    KVROPE_IQ4_NL = 11,
    KVROPE_I32 = 12,
    KVROPE_U32 = 13,
    KVROPE_I64 = 14,
    KVROPE_U8 = 15,
    KVROPE_U16 = 16,
    KVROPE_I8 = 17,
    KVROPE_E2M1 = 18,
};

// A serving engine's cache format. docs/formats.md has each one's dtypes, arithmetic and pages.
typedef int32_t kvrope_preset;
enum {
    KVROPE_PRESET_FP8_PER_HEAD = 1,
    KVROPE_PRESET_INT8_PER_HEAD = 2,
    KVROPE_PRESET_DEEPSEEK_V32 = 3,
    KVROPE_PRESET_DEEPSEEK_INDEXER = 4,
    KVROPE_PRESET_DEEPSEEK_V4 = 5,
    KVROPE_PRESET_MXFP8 = 6,
    KVROPE_PRESET_MXFP4 = 7,
    KVROPE_PRESET_NVFP4 = 8,
};

// The room for axes. A tensor has one to four.
#define KVROPE_MAX_RANK 6

// A view. With neither `data` nor `buffer` it is a placeholder, which can be checked and prepared.
typedef struct kvrope_tensor {
    uint32_t size;
    kvrope_dtype dtype;
    uint32_t rank;
    // An fp8, i8 or e2m1 value is its code times this, and times any scale below. 0 stands for 1.
    float scale;
    // In elements, outermost first.
    uint64_t shape[KVROPE_MAX_RANK];
    // In bytes. The last stride of a block type is the size of a block.
    uint64_t strides[KVROPE_MAX_RANK];
    // Your memory: a device pointer on CUDA, USM on SYCL, and host memory on the CPU. It must hold
    // the whole view until the work has finished. Only an operation's outputs are written.
    const void* data;
    const kvrope_buffer* buffer;
    // Bytes from the start of `data` or `buffer` to the first element.
    uint64_t offset;
    // Unless 0, the last axis lies in runs of this many adjacent elements, and its stride goes from
    // run to run.
    uint64_t run;
    // At most one of these. Static scales are f32, `[1]` or `[H]`, and are read at each launch.
    // Dynamic ones have one for each group of a head, and writing the codes writes them too.
    const struct kvrope_tensor *static_scales, *dynamic_scales;
    // The arithmetic of docs/formats.md. A preset, which needs `dynamic_scales`, gives its own, and
    // each field after it that isn't 0 replaces that part.
    kvrope_preset preset;
    uint32_t divide;
    kvrope_dtype round_first;
    uint32_t powers_of_two;
    float least_peak;
    float least_scale;
} kvrope_tensor;

// Fills in dense row-major `strides`. `bytes`, unless null, gets the size of the elements.
kvrope_status kvrope_tensor_make_contiguous(kvrope_tensor* tensor, uint64_t* bytes);

// Likewise for a tensor of `[pages, page_size, H, D]` with a `run` of x, whose memory is in the
// order `[pages, H, D / x, page_size, x]`.
kvrope_status kvrope_tensor_make_key_pages(kvrope_tensor* tensor, uint64_t* bytes);

// A preset's dtypes, and how many elements of a head share a scale.
kvrope_status kvrope_preset_describe(kvrope_preset preset, uint64_t head_size, kvrope_dtype* codes,
                                     kvrope_dtype* scales, uint64_t* group);

// The size of one of its pages, with K, V and their scales.
kvrope_status kvrope_preset_page_bytes(kvrope_preset preset, uint64_t page_size, uint64_t heads,
                                       uint64_t head_size, uint64_t* bytes);

// Views `bytes`, a u8 tensor of `[pages, page_bytes]`, as the caches `k` and `v`. They point to
// `k_scales` and `v_scales`, so keep those where they are. Set the `size` of all four first. One
// that the preset lacks gets a `rank` of 0.
kvrope_status kvrope_preset_caches(kvrope_preset preset, const kvrope_tensor* bytes,
                                   uint64_t page_size, uint64_t heads, uint64_t head_size,
                                   kvrope_tensor* k, kvrope_tensor* k_scales, kvrope_tensor* v,
                                   kvrope_tensor* v_scales);

// ---- Caches ----

// One layer's keys and values, with their formats. An operation takes it as `kv`.
//
// A format is text, as in docs/formats.md: "q8_0", "nvfp4", "i8+scale=0.125", "q4_0+hadamard=64",
// or "q8_0/q4_0" for keys and values that differ.
typedef struct kvrope_cache kvrope_cache;

typedef struct kvrope_cache_layout {
    uint32_t size;
    // Whether a page lies in memory head by head. The shape keeps its order.
    uint32_t head_major;
    const char* format;
    // That of the keys: [pages, page_size, H, D]. A flat cache is one page.
    uint64_t shape[4];
    // The size of a head of values. 0 stands for D.
    uint64_t value_size;
    // Adds the remedies that keep a model's answers in that format, as in docs/formats.md. A page
    // must then be a whole sequence, and the cache needs kvrope_cache_balance.
    uint64_t for_model;
} kvrope_cache_layout;

// The bytes start as zeros, on the device's own stream.
kvrope_status kvrope_cache_allocate(const kvrope_device* device, const kvrope_cache_layout* layout,
                                    kvrope_cache** cache);

// Lays a cache over your tensors, on any strides. `v` may be null, and a preset's codes need their
// `dynamic_scales`. It keeps their buffers alive, but not your `data`.
kvrope_status kvrope_cache_over(const kvrope_device* device, const char* format,
                                const kvrope_tensor* k, const kvrope_tensor* v,
                                kvrope_cache** cache);

// What its codes, scales and remedies take.
kvrope_status kvrope_cache_bytes(const kvrope_cache* cache, uint64_t* bytes);

// Balances a "+balanced" cache that holds no keys yet, by a few dozen rotated queries and keys,
// [T, Hq, D] and [T, H, D]. Leave out a sequence's first token, and spread the rest over the
// positions that the cache will hold. It waits for the device's own stream.
kvrope_status kvrope_cache_balance(const kvrope_cache* cache, const kvrope_tensor* q,
                                   const kvrope_tensor* k);

// Starts a sequence of an "+exact" cache anew, with `padding` entries before its first token. Only
// left padding needs it. It waits likewise.
kvrope_status kvrope_cache_start_sequence(const kvrope_cache* cache, uint64_t sequence,
                                          uint32_t padding);

enum {
    // The lists name pages, and not slots.
    KVROPE_MOVE_PAGES = 1,
    // As the fields `in_order` and `disjoint` of `kvrope_op`.
    KVROPE_MOVE_IN_ORDER = 2,
    KVROPE_MOVE_DISJOINT = 4,
};

// Launches the move of the keys and that of the values, from the slots `from` of `src` to the slots
// `to` of `dst`, which may be `src`. Like `kvrope_run`, it compiles on first use.
kvrope_status kvrope_cache_move(const kvrope_cache* src, const kvrope_tensor* from,
                                const kvrope_cache* dst, const kvrope_tensor* to, uint32_t flags,
                                void* stream);

// As with a buffer, wait for other streams first.
void kvrope_cache_free(kvrope_cache* cache);

// ---- Rotations ----

typedef int32_t kvrope_rope_mode;
enum {
    KVROPE_ROPE_NORMAL = 1,
    KVROPE_ROPE_NEOX = 2,
    KVROPE_ROPE_MROPE = 3,
    KVROPE_ROPE_IMROPE = 4,
    KVROPE_ROPE_VISION = 5,
};

// A rotation's parameters, under ggml's names. Start from `kvrope_rope_defaults`.
typedef struct kvrope_rope {
    uint32_t size;
    kvrope_rope_mode mode;
    uint32_t dims;
    uint32_t offset;
    uint32_t sections[4];
    uint32_t inverse;
    // Whether YaRN rounds the ends of its ramp to whole pairs.
    uint32_t truncate;
    // Negative if there is none.
    int64_t orig_ctx;
    double base;
    double freq_scale;
    double ext_factor;
    double attn_factor;
    double beta_fast;
    double beta_slow;
    // Optional, in host memory: a divisor for each pair's frequency.
    const double* freq_factors;
    uint64_t freq_factor_count;
    // Optional, in host memory: each pair's radians per position, in place of `base` and scaling.
    const double* frequencies;
    uint64_t frequency_count;
    // Optional, in host memory, for the normal and NeoX modes: each pair's position axis, 0 to 3.
    const uint8_t* axes;
    uint64_t axis_count;
} kvrope_rope;

// A plain rotation of `dims` elements, with no scaling.
static inline kvrope_rope kvrope_rope_defaults(kvrope_rope_mode mode, uint32_t dims, double base) {
    kvrope_rope rope;
    memset(&rope, 0, sizeof rope);
    rope.size = sizeof rope;
    rope.mode = mode;
    rope.dims = dims;
    rope.truncate = 1;
    rope.orig_ctx = -1;
    rope.base = base;
    rope.freq_scale = rope.attn_factor = rope.beta_slow = 1;
    rope.beta_fast = 32;
    return rope;
}

// A Hugging Face `config.json`, and what it can't know. All but `json` are optional.
typedef struct kvrope_hf_config {
    uint32_t size;
    kvrope_rope_mode mode;
    const char* json;
    const char* layer_type;
    uint64_t seq_len;           // The most tokens in a sequence, for `dynamic` and `longrope`.
    const char* const* ignore;  // Fields that aren't understood, and that you know to be harmless.
    uint64_t ignore_count;
    // Whether it asks for the layer with the number `layer`, where only some have RoPE.
    uint32_t has_layer;
    uint32_t layer;
} kvrope_hf_config;

// A rotation on a device, for all its streams. Making or freeing one allocates and waits, so do
// neither while a stream is being captured. Free it after the work on your streams has finished.
typedef struct kvrope_table kvrope_table;

kvrope_status kvrope_table_create(const kvrope_device* device, const kvrope_rope* rope,
                                  kvrope_table** table);
kvrope_status kvrope_table_from_hf_config(const kvrope_device* device,
                                          const kvrope_hf_config* config, kvrope_table** table);
void kvrope_table_free(kvrope_table* table);

// ---- Operations ----

// What happens to Q, K or V besides the rotation: norm, rotate, Hadamard, convert.
typedef struct kvrope_stages {
    uint32_t size;
    // Whether each head gets an RMS norm, with `eps` and optionally `norm_weight`.
    uint32_t norm;
    float eps;
    // The size of a Hadamard transform, or 0.
    uint32_t hadamard;
    const kvrope_tensor* norm_weight;
    // These four need `norm`. With `layer_norm` it subtracts the mean first.
    const kvrope_tensor* norm_bias;
    uint32_t layer_norm;
    uint32_t norm_after_rope;
    // Added to each element of `norm_weight`, in f32.
    float norm_weight_offset;
    // Unless all three are 0, each head is multiplied, after its norm and rotation, by
    // 1 + beta ln(1 + floor((max(position, 0) + shift) / period)).
    float position_beta;
    uint32_t position_period;
    uint32_t position_shift;
} kvrope_stages;

// Beside each kind are the fields of `kvrope_op` that it takes, with the optional ones in brackets.
// Setting any other is an error. Stages marked * can have only a Hadamard.
typedef int32_t kvrope_op_kind;
enum {
    // src, dst, [stages*]
    KVROPE_OP_CPY = 1,
    // src, dst, region_offset, region_strides, [base]
    KVROPE_OP_SET = 2,
    // src, rows, dst, [by_tokens]
    KVROPE_OP_SET_ROWS = 3,
    // src, positions, rope, dst, [stages], [cos_sin]
    KVROPE_OP_ROPE = 4,
    // src, positions, rope, rows, dst, [stages], [cos_sin]
    KVROPE_OP_ROPE_SET_ROWS = 5,
    // k, [k_cache, rows, [v, v_cache], [allow_fewer_rows], [reserve_slot, reserved_slot]],
    // [positions, [rope, [cos_sin]]], [q, q_out, [q_copy], [query_prefix]], [k_out], [q_stages],
    // [k_stages], [v_stages]
    KVROPE_OP_APPEND_KV = 6,
    // cache, deltas, rope, [rows, [disjoint]], [stages*]
    KVROPE_OP_SHIFT = 7,
    // k_cache, k_out, rows or pages, [v_cache, v_out], [deltas, rope], [k_stages*], [v_stages*]
    KVROPE_OP_READ_KV = 8,
    // src, dst, (from, to) or (from_pages, to_pages), [disjoint], [in_order]
    KVROPE_OP_MOVE_KV = 9,
    // q, k_cache, v_cache, out, [rows or pages], [lengths, [window]], [starts], [mask], [sinks],
    // [lse], [scale], [soft_cap], [k_stages*], [v_stages*]
    // Each Hadamard is the one that its cache was written with. Leave K's out if Q has it too.
    KVROPE_OP_ATTEND = 10,
};

// One operation. Error messages call the operands by these names.
typedef struct kvrope_op {
    uint32_t size;
    kvrope_op_kind kind;
    const kvrope_tensor *src, *dst, *base, *cache;
    const kvrope_tensor *q, *q_out;
    const kvrope_tensor *k, *k_out, *k_cache;
    const kvrope_tensor *v, *v_out, *v_cache;
    const kvrope_tensor *positions, *deltas;
    const kvrope_tensor *rows, *pages, *from, *to, *from_pages, *to_pages;
    const kvrope_table* rope;
    const kvrope_stages *stages, *q_stages, *k_stages, *v_stages;
    // Where `src` goes in `dst`, in bytes, with a stride for each axis of `src`.
    uint64_t region_offset;
    uint64_t region_strides[KVROPE_MAX_RANK];
    // Whether the moves are made one after another. By default every read comes before every write.
    uint64_t in_order;
    // Your own angles: for each position, every pair's cosine and then every pair's sine.
    const kvrope_tensor* cos_sin;
    // A second output for Q, in any cache type.
    const kvrope_tensor* q_copy;
    // How many more elements Q's heads have than K's. They come first, and are not rotated.
    uint32_t query_prefix;
    // Whether `rows` may have fewer tokens than `k`. The later ones are then padding.
    uint32_t allow_fewer_rows;
    // Whether the slot `reserved_slot` is padding too.
    uint64_t reserve_slot;
    uint64_t reserved_slot;
    // Attention's result, and the logarithm of each softmax's denominator.
    const kvrope_tensor *out, *lse;
    // Where each sequence's entries end, and the first that is seen.
    const kvrope_tensor *lengths, *starts;
    // What is added to the scores, and each head's score of an entry that has no value.
    const kvrope_tensor *mask, *sinks;
    // How many entries a query sees, its own included, or 0 for all.
    uint64_t window;
    // What multiplies the scores. 0 stands for 1 / sqrt(head size).
    float scale;
    // Unless 0, a score s becomes soft_cap tanh(s / soft_cap).
    float soft_cap;
    // Whether `src` is [T, H, D], `rows` is [T] and `dst` is [R, H, D], and not of ggml's form.
    uint32_t by_tokens;
    // Your promise that no destination of a move is also a source, or that a shift lists no slot
    // twice. It saves a pass through scratch memory.
    uint32_t disjoint;
    // In an append, a shift, a read or attention, this stands for `k_cache` and `v_cache`, or for
    // `cache`, and for the Hadamard transforms that they are stored with.
    const kvrope_cache* kv;
} kvrope_op;

// Says whether `op` would be accepted. It compiles and launches nothing.
kvrope_status kvrope_check(const kvrope_device* device, const kvrope_op* op);

// Launches `op` without waiting for it, first compiling any kernel that it needs.
kvrope_status kvrope_run(const kvrope_device* device, const kvrope_op* op, void* stream);

// The kernels for operations with one kind, set of operands, dtypes, stages and head size.
typedef struct kvrope_prepared kvrope_prepared;

// Compiles all that operations like `op` can need. Token counts, strides, memory and the table may
// differ later, though other alignments, head counts or rotated spans can get a slower kernel.
kvrope_status kvrope_prepare(const kvrope_device* device, const kvrope_op* op,
                             kvrope_prepared** prepared);

// Checks `op` and launches it. It never compiles, and on CUDA it allocates no device memory and
// waits for nothing, so it can be captured in a graph.
kvrope_status kvrope_prepared_run(const kvrope_prepared* prepared, const kvrope_op* op,
                                  void* stream);

void kvrope_prepared_free(kvrope_prepared* prepared);

// One call, checked and planned. It keeps its buffers and table alive, but not your `data`.
typedef struct kvrope_bound kvrope_bound;

kvrope_status kvrope_bind(const kvrope_prepared* prepared, const kvrope_op* op,
                          kvrope_bound** bound);

// Each launch sees the latest positions, indices and data.
kvrope_status kvrope_bound_launch(const kvrope_bound* bound, void* stream);

void kvrope_bound_free(kvrope_bound* bound);

#ifdef __cplusplus
}
#endif

#endif  // KVROPE_H
