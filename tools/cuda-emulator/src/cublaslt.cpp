// cuBLASLt, for the products that Soliton asks for: D = alpha * op(A) * op(B) + beta * C, column-major, with bf16
// inputs and f32 sums. Anything else is reported.

#include <cstring>
#include <utility>

#include "machine.h"

using namespace emu;

namespace {

constexpr int SUCCESS = 0;
constexpr int R_32F = 0, R_16BF = 14, COMPUTE_32F = 68;
constexpr int DESC_TRANSA = 3, DESC_TRANSB = 4, OP_N = 0, OP_T = 1;
constexpr int PREF_MAX_WORKSPACE_BYTES = 1, PREF_REDUCTION_SCHEME_MASK = 3, PREF_MIN_ALIGNMENT_A_BYTES = 5;

constexpr u32 REDUCTION_COMPUTE_TYPE = 2;

struct Description {
    int transpose_a = OP_N, transpose_b = OP_N;
};

struct Layout {
    int type;
    u64 rows, columns, pitch;

    u32 element_bytes() const { return type == R_32F ? 4 : 2; }
    u64 bytes() const { return ((columns - 1) * pitch + rows) * element_bytes(); }
};

struct Preference {
    u64 workspace_bytes = 0;
    u32 reduction_schemes = 7;
    u32 alignments[4] = {256, 256, 256, 256};
};

// It assumes all that the preference allowed it to.
struct Algorithm {
    Preference preference;
    char unused[64 - sizeof(Preference)];
};

struct Heuristic {
    Algorithm algorithm;
    size_t workspace_bytes;
    int state;
    float waves;
    int reserved[4];
};

char handle;

template <class T>
int set(T& field, const void* value, size_t bytes) {
    if (bytes != sizeof field) fault("cuBLASLt: an attribute of %zu bytes was given %zu", sizeof field, bytes);
    std::memcpy(&field, value, bytes);
    return SUCCESS;
}

template <class T>
int destroy(T* object) {
    delete object;
    return SUCCESS;
}

// A factor with a column for each of its vectors along K, and the elements from one number of those to the next.
struct Factor : Layout {
    u64 step = 1;

    Factor(const Layout& stored, bool transposed) : Layout(stored) {
        if (rows % 8 || pitch % 8) fault("cuBLASLt: columns of %llu, %llu apart, miss the tensor cores", rows, pitch);
        if (transposed) std::swap(rows, columns), std::swap(pitch, step);
    }
};

std::pair<Factor, Factor> check_product(const Description& description, const Layout& stored_a, const Layout& stored_b,
                                        const Layout& c, const Layout& d) {
    Factor a(stored_a, description.transpose_a == OP_N), b(stored_b, description.transpose_b == OP_T);
    if (a.type != R_16BF || b.type != R_16BF || c.type != d.type) fault("cuBLASLt: A and B must be bf16, and C as D");
    if (a.rows != b.rows || d.rows != a.columns || d.columns != b.columns || c.rows != d.rows ||
        c.columns != d.columns) {
        fault("cuBLASLt: (%llu x %llu)^T * (%llu x %llu) + (%llu x %llu) is not %llu x %llu", a.rows, a.columns, b.rows,
              b.columns, c.rows, c.columns, d.rows, d.columns);
    }
    return {a, b};
}

// Columns padded with zeros to whole groups of MMA_DEPTH.
constexpr u64 MMA_DEPTH = 16;
std::vector<float> widen(const unsigned short* matrix, const Factor& layout, u64 depth) {
    std::vector<float> wide(layout.columns * depth);
    for (u64 column = 0; column < layout.columns; column++) {
        const unsigned short* from = matrix + column * layout.pitch;
        for (u64 k = 0; k < layout.rows; k++) wide[column * depth + k] = from_bf16(from[k * layout.step]);
    }
    return wide;
}

// In the order of a chain of `mma`, as on Hopper.
float dot(const float* a, const float* b, u64 depth) {
    float total = 0;
    for (u64 k = 0; k < depth; k += MMA_DEPTH) {
        float sum = 0;
        for (u64 i = k; i < k + MMA_DEPTH; i++) sum += a[i] * b[i];
        total += sum;
    }
    return total;
}

}  // namespace

extern "C" {

size_t cublasLtGetVersion() { return 130000; }
int cublasLtCreate(void** out) { return *out = &handle, SUCCESS; }
int cublasLtDestroy(void*) { return SUCCESS; }
int cublasLtMatmulDescDestroy(Description* description) { return destroy(description); }
int cublasLtMatrixLayoutDestroy(Layout* layout) { return destroy(layout); }
int cublasLtMatmulPreferenceCreate(Preference** preference) { return *preference = new Preference, SUCCESS; }
int cublasLtMatmulPreferenceDestroy(Preference* preference) { return destroy(preference); }

int cublasLtMatmulDescCreate(Description** description, int compute, int scale) {
    if (compute != COMPUTE_32F || scale != R_32F) fault("cuBLASLt: only f32 sums and scales are emulated");
    return *description = new Description, SUCCESS;
}

int cublasLtMatmulDescSetAttribute(Description* description, int attribute, const void* value, size_t bytes) {
    if (attribute == DESC_TRANSA) return set(description->transpose_a, value, bytes);
    if (attribute == DESC_TRANSB) return set(description->transpose_b, value, bytes);
    fault("cuBLASLt: descriptor attribute %d is not emulated", attribute);
}

int cublasLtMatrixLayoutCreate(Layout** layout, int type, u64 rows, u64 columns, long long pitch) {
    if ((type != R_32F && type != R_16BF) || rows == 0 || columns == 0 || pitch < static_cast<long long>(rows)) {
        fault("cuBLASLt: a layout of type %d, %llu x %llu, with a leading dimension of %lld", type, rows, columns,
              pitch);
    }
    return *layout = new Layout{type, rows, columns, u64(pitch)}, SUCCESS;
}

int cublasLtMatmulPreferenceSetAttribute(Preference* preference, int attribute, const void* value, size_t bytes) {
    if (attribute == PREF_MAX_WORKSPACE_BYTES) return set(preference->workspace_bytes, value, bytes);
    if (attribute == PREF_REDUCTION_SCHEME_MASK) return set(preference->reduction_schemes, value, bytes);
    if (u32 matrix = attribute - PREF_MIN_ALIGNMENT_A_BYTES; matrix < 4)
        return set(preference->alignments[matrix], value, bytes);
    fault("cuBLASLt: preference attribute %d is not emulated", attribute);
}

int cublasLtMatmulAlgoGetHeuristic(void*, Description* description, Layout* a, Layout* b, Layout* c, Layout* d,
                                   Preference* preference, int, Heuristic* results, int* count) {
    check_product(*description, *a, *b, *c, *d);
    if (preference->reduction_schemes & ~REDUCTION_COMPUTE_TYPE) fault("cuBLASLt may add parts of K in place");
    *results = {{*preference, {}}, preference->workspace_bytes, SUCCESS, 1, {}};
    return *count = 1, SUCCESS;
}

int cublasLtMatmul(void*, Description* description, const float* alpha, const unsigned short* a, Layout* a_layout,
                   const unsigned short* b, Layout* b_layout, const float* beta, const void* c, Layout* c_layout,
                   void* d, Layout* d_layout, const Algorithm* algorithm, void* workspace, size_t workspace_bytes,
                   void*) {
    std::lock_guard lock(device_lock);
    auto [a_factor, b_factor] = check_product(*description, *a_layout, *b_layout, *c_layout, *d_layout);
    if (!algorithm) fault("cuBLASLt: with no algorithm it may split K");
    const Preference& assumed = algorithm->preference;
    check_global(a, a_layout->bytes(), assumed.alignments[0]);
    check_global(b, b_layout->bytes(), assumed.alignments[1]);
    if (*beta != 0) check_global(c, c_layout->bytes(), assumed.alignments[2]);
    check_global(d, d_layout->bytes(), assumed.alignments[3]);
    if (workspace_bytes < assumed.workspace_bytes) fault("cuBLASLt: the workspace is smaller than the preference said");
    if (workspace_bytes) check_global(workspace, workspace_bytes, 256);

    u64 depth = (a_factor.rows + MMA_DEPTH - 1) / MMA_DEPTH * MMA_DEPTH;
    std::vector<float> wide_a = widen(a, a_factor, depth), wide_b = widen(b, b_factor, depth);
    for (u64 row = 0; row < d_layout->rows; row++) {
        for (u64 column = 0; column < d_layout->columns; column++) {
            float value = *alpha * dot(&wide_a[row * depth], &wide_b[column * depth], depth);
            u64 from = column * c_layout->pitch + row, to = column * d_layout->pitch + row;
            if (d_layout->type == R_32F) {
                static_cast<float*>(d)[to] = *beta == 0 ? value : value + *beta * static_cast<const float*>(c)[from];
            } else {
                // As on Hopper, where such a product is added to memory once it has been rounded.
                if (*beta == 1) value = from_bf16(to_bf16(value));
                if (*beta != 0) value += *beta * from_bf16(static_cast<const unsigned short*>(c)[from]);
                static_cast<unsigned short*>(d)[to] = to_bf16(value);
            }
        }
    }
    return SUCCESS;
}

}  // extern "C"
