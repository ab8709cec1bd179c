#pragma once

// Marks for the code inside kernels, which must inline, and which either back end may compile.

#ifdef __CUDACC__
#define SHARDINIT_PORTABLE __host__ __device__ __forceinline__
#elif defined(SHARDINIT_QUICK_BUILD)
// For tests and sanitizers: the kernels, fully inlined and unrolled, take minutes to compile.
#define SHARDINIT_PORTABLE inline
#else
#define SHARDINIT_PORTABLE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__)
#define SHARDINIT_UNROLL _Pragma("unroll")
#define SHARDINIT_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__) || defined(SHARDINIT_QUICK_BUILD)
#define SHARDINIT_UNROLL
#define SHARDINIT_NO_UNROLL
#else
#define SHARDINIT_UNROLL _Pragma("GCC unroll 16")
#define SHARDINIT_NO_UNROLL _Pragma("GCC unroll 1")
#endif
