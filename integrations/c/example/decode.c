// Decodes a few tokens with a q8_0 cache on a device, and checks attention on the host.
//
//     cc decode.c $(pkg-config --cflags --libs kvrope) -lm && ./a.out [cuda|sycl|wgpu|cpu]

#include <kvrope.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLOTS = 16, WIDTH = 64, TOKENS = 5 };

// One head of each.
typedef struct {
    float q[WIDTH], k[WIDTH], v[WIDTH];
} Token;

static void require(int holds, const char* what) {
    if (holds) return;
    fprintf(stderr, "%s\n", what);
    exit(1);
}

static void check(kvrope_status status) { require(status == KVROPE_OK, kvrope_last_error()); }

// The head of one token that is number `n` in `memory`.
static kvrope_tensor head(const kvrope_buffer* memory, int n) {
    kvrope_tensor tensor = {.size = sizeof tensor,
                            .dtype = KVROPE_F32,
                            .rank = 3,
                            .shape = {1, 1, WIDTH},
                            .buffer = memory,
                            .offset = n * WIDTH * sizeof(float)};
    check(kvrope_tensor_make_contiguous(&tensor, NULL));
    return tensor;
}

// The integer that is number `n` in `memory`.
static kvrope_tensor integer(const kvrope_buffer* memory, int n) {
    return (kvrope_tensor){.size = sizeof(kvrope_tensor),
                           .dtype = KVROPE_I32,
                           .rank = 1,
                           .shape = {1},
                           .strides = {sizeof(int32_t)},
                           .buffer = memory,
                           .offset = n * sizeof(int32_t)};
}

// Compiles and plans a call once, which leaves only its launch for each step.
static kvrope_bound* bind(const kvrope_device* device, const kvrope_op* op) {
    kvrope_prepared* prepared;
    kvrope_bound* bound;
    check(kvrope_prepare(device, op, &prepared));
    check(kvrope_bind(prepared, op, &bound));
    kvrope_prepared_free(prepared);
    return bound;
}

// Stores a token a step and attends to all so far. Each token gets its rotated Q and K back, and
// `found` the last step's attention.
static void decode(const kvrope_device* device, Token* tokens, float* found) {
    const kvrope_rope rope = kvrope_rope_defaults(KVROPE_ROPE_NEOX, WIDTH, 10000);
    const kvrope_cache_layout layout = {
        .size = sizeof layout, .format = "q8_0", .shape = {1, SLOTS, 1, WIDTH}};
    kvrope_table* table;
    kvrope_cache* cache;
    kvrope_buffer *heads, *numbers;
    check(kvrope_table_create(device, &rope, &table));
    check(kvrope_cache_allocate(device, &layout, &cache));
    check(kvrope_buffer_allocate(device, sizeof(Token) + WIDTH * sizeof(float), &heads));
    check(kvrope_buffer_allocate(device, 2 * sizeof(int32_t), &numbers));

    // Here a token's slot is also its position.
    const kvrope_tensor q = head(heads, 0), k = head(heads, 1), v = head(heads, 2);
    const kvrope_tensor out = head(heads, 3), at = integer(numbers, 0), len = integer(numbers, 1);
    const kvrope_op append = {.size = sizeof append,
                              .kind = KVROPE_OP_APPEND_KV,
                              .kv = cache,
                              .q = &q,
                              .q_out = &q,
                              .k = &k,
                              .k_out = &k,
                              .v = &v,
                              .rows = &at,
                              .positions = &at,
                              .rope = table};
    const kvrope_op attend = {.size = sizeof attend,
                              .kind = KVROPE_OP_ATTEND,
                              .kv = cache,
                              .q = &q,
                              .lengths = &len,
                              .out = &out};
    kvrope_bound *write = bind(device, &append), *read = bind(device, &attend);

    for (int32_t n = 0; n < TOKENS; ++n) {
        const int32_t at_and_len[] = {n, n + 1};
        check(kvrope_buffer_write(heads, 0, &tokens[n], sizeof(Token)));
        check(kvrope_buffer_write(numbers, 0, at_and_len, sizeof at_and_len));
        check(kvrope_bound_launch(write, KVROPE_OWN_STREAM));
        check(kvrope_bound_launch(read, KVROPE_OWN_STREAM));
        check(kvrope_buffer_read(heads, 0, &tokens[n], sizeof(Token)));
    }
    check(kvrope_buffer_read(heads, out.offset, found, WIDTH * sizeof(float)));

    kvrope_table_free(table);
    kvrope_cache_free(cache);
    kvrope_buffer_free(heads);
    kvrope_buffer_free(numbers);
    kvrope_bound_free(write);
    kvrope_bound_free(read);
}

// Element `i` of the last token's attention, without a cache.
static float plain_attention(const Token* tokens, int i) {
    float sum = 0, total = 0;
    for (int n = 0; n < TOKENS; ++n) {
        float score = 0;
        for (int j = 0; j < WIDTH; ++j) score += tokens[TOKENS - 1].q[j] * tokens[n].k[j];
        const float weight = expf(score / sqrtf(WIDTH));
        sum += weight * tokens[n].v[i];
        total += weight;
    }
    return sum / total;
}

static kvrope_backend backend_named(const char* name) {
    if (!strcmp(name, "cuda")) return KVROPE_BACKEND_CUDA;
    if (!strcmp(name, "sycl")) return KVROPE_BACKEND_SYCL;
    if (!strcmp(name, "wgpu")) return KVROPE_BACKEND_WGPU;
    require(!strcmp(name, "cpu"), "the back end is cuda, sycl, wgpu or cpu");
    return KVROPE_BACKEND_CPU;
}

int main(int argc, char** argv) {
    const kvrope_backend backend = argc > 1 ? backend_named(argv[1]) : KVROPE_BACKEND_ANY;
    kvrope_device* device;
    const kvrope_device_info* info;
    check(kvrope_device_open(backend, KVROPE_BEST_DEVICE, &device));
    check(kvrope_device_describe(device, &info));
    printf("kvrope %s on %s: %s\n", kvrope_version(), info->backend_name, info->name);

    Token tokens[TOKENS];
    for (int n = 0; n < TOKENS; ++n) {
        for (int i = 0; i < WIDTH; ++i) {
            const float x = (float)(n * WIDTH + i);
            tokens[n].q[i] = sinf(x), tokens[n].k[i] = cosf(x), tokens[n].v[i] = sinf(2 * x);
        }
    }
    float found[WIDTH];
    decode(device, tokens, found);
    kvrope_device_free(device);

    // The values are at most 1, and q8_0 has 127 steps up to that.
    for (int i = 0; i < WIDTH; ++i) {
        require(fabsf(found[i] - plain_attention(tokens, i)) < 1.0f / 127, "attention is wrong");
    }
    puts("attention over the cache is right");
    return 0;
}
