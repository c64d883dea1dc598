// Sums stay in a GPU's registers only if their loops are unrolled. A CPU would just compile longer.
#if ON_CPU
#define UNROLLED_ON_GPU ROLLED
#else
#define UNROLLED_ON_GPU UNROLLED
#endif
