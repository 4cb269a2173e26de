// The parts of CUDA C++ that the kernels use, for a host compiler. It precedes every kernel's source.
#pragma once
#include "runtime.h"

// nvrtc.cpp finds the kernels by the attribute that __global__ leaves.
#define __global__ __attribute__((visibility("internal")))
#define __device__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) alignas(bytes)
#define __shared__ _Pragma("GCC error \"take shared memory from dynamic_shared()\"")

#define threadIdx (emu::registers->thread)
#define blockIdx (emu::registers->block)
#define blockDim (emu::registers->block_size)
#define gridDim (emu::registers->grid_size)

using size_t = decltype(sizeof 0);

#define VECTORS(name, T)                                                       \
    struct alignas(8) name##2 { T x, y; };                                     \
    struct alignas(16) name##4 { T x, y, z, w; };                              \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(float, float)
#undef VECTORS

namespace emu {

template <class To, class From>
To bits_as(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

inline u32 lane() { return threadIdx.x % 32; }

// The driver has only a pointer to the parameter, whose type is known here.
template <class Parameter>
void enter(void (*kernel)(Parameter), const void* bytes) {
    static_assert(sizeof(Parameter) <= 4096);
    alignas(Parameter) char parameter[sizeof(Parameter)];
    __builtin_memcpy(parameter, bytes, sizeof parameter);
    kernel(*reinterpret_cast<Parameter*>(parameter));
}

template <class Parameter>
constexpr unsigned parameter_bytes(void (*)(Parameter)) {
    return sizeof(Parameter);
}

template <class T, class Update>
T atomic(T* pointer, Update update) {
    T old = *pointer;
    *pointer = update(old);
    published(pointer);
    return old;
}

}  // namespace emu

// ---- Numbers

extern "C" {
float expf(float), exp2f(float), logf(float), log2f(float), log1pf(float), sqrtf(float), fabsf(float);
float fmaf(float, float, float), fminf(float, float), fmaxf(float, float), rintf(float), floorf(float);
double rint(double);
}

template <class A, class B>
auto min(A a, B b) -> decltype(a + b) {
    using T = decltype(a + b);
    return T(b) < T(a) || a != a ? T(b) : T(a);
}

template <class A, class B>
auto max(A a, B b) -> decltype(a + b) {
    using T = decltype(a + b);
    return T(b) > T(a) || a != a ? T(b) : T(a);
}

inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }

inline void sincospif(float x, float* sine, float* cosine) {
    *sine = __builtin_sin(x * 3.141592653589793);
    *cosine = __builtin_cos(x * 3.141592653589793);
}

inline float __uint_as_float(unsigned x) { return emu::bits_as<float>(x); }
inline unsigned __float_as_uint(float x) { return emu::bits_as<unsigned>(x); }
inline void __builtin_assume(bool) {}
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return (1ull * high << 32 | low) >> by % 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }

// ---- Warps and blocks

inline void __syncthreads() { emu::barrier_sync(0, 0); }
inline void __syncwarp(unsigned mask = ~0u) { emu::sync_warp(mask); }
inline unsigned __ballot_sync(unsigned mask, bool predicate) { return emu::ballot(mask, predicate); }
inline int __any_sync(unsigned mask, bool predicate) { return emu::ballot(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, bool predicate) { return emu::ballot(mask, !predicate) == 0; }

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned source, unsigned width = 32) {
    return emu::bits_as<T>(emu::shuffle(mask, emu::bits_as<emu::u64>(value), emu::lane() / width * width + source % width));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned flip) {
    return __shfl_sync(mask, value, emu::lane() ^ flip);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta) {
    return __shfl_sync(mask, value, emu::lane() >= delta ? emu::lane() - delta : emu::lane());
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta) {
    return __shfl_sync(mask, value, emu::lane() + delta < 32 ? emu::lane() + delta : emu::lane());
}

// ---- Memory. Every write is visible at once, so fences and cache hints do nothing.

inline void __threadfence() {}
inline void __threadfence_system() {}
inline void __nanosleep(unsigned) { emu::poll(); }

template <class T>
T __ldg(const T* pointer) { return *pointer; }

template <class T>
T __ldcg(const T* pointer) { return *pointer; }

template <class T, class V>
T atomicAdd(T* pointer, V value) { return emu::atomic(pointer, [&](T old) { return old + T(value); }); }

inline unsigned atomicInc(unsigned* pointer, unsigned last) { return emu::atomic(pointer, [&](unsigned old) { return old >= last ? 0 : old + 1; }); }

template <class T, class V>
T atomicOr(T* pointer, V value) { return emu::atomic(pointer, [&](T old) { return old | T(value); }); }

template <class T, class V>
T atomicMax(T* pointer, V value) { return emu::atomic(pointer, [&](T old) { return max(old, T(value)); }); }

template <class T, class V>
T atomicExch(T* pointer, V value) { return emu::atomic(pointer, [&](T) { return T(value); }); }
