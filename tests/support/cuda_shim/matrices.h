// mma.sync and ldmatrix. The places of elements are those in the PTX manual's "Matrix Fragments" sections, in its terms:
// element i of a lane's fragment lies at a row and a column that follow from groupID and threadID_in_group.

struct Place { int row, col; };
#define FRAGMENT(name, ROW, COL)                                    \
  static constexpr Place name(int laneid, int i) {                  \
    int groupID = laneid >> 2, threadID_in_group = laneid % 4;      \
    return {ROW, COL};                                              \
  }

FRAGMENT(accumulator, i < 2 ? groupID : groupID + 8, threadID_in_group * 2 + (i & 1))

struct Bytes {
  static constexpr int PER_WORD = 4;
  static double element(const unsigned* words, int i) { return (signed char)(words[i / 4] >> i % 4 * 8); }
};
struct S8K16 : Bytes {
  static constexpr int K = 16;
  FRAGMENT(a, i < 4 ? groupID : groupID + 8, threadID_in_group * 4 + (i & 3))
  FRAGMENT(b, threadID_in_group * 4 + i, groupID)
};
struct S8K32 : Bytes {
  static constexpr int K = 32;
  FRAGMENT(a, i < 4 || (8 <= i && i < 12) ? groupID : groupID + 8, threadID_in_group * 4 + (i & 3) + (i >= 8 ? 16 : 0))
  FRAGMENT(b, threadID_in_group * 4 + (i & 3) + (i >= 4 ? 16 : 0), groupID)
};
struct F16K16 {
  static constexpr int K = 16, PER_WORD = 2;
  static double element(const unsigned* words, int i) { return from_half(words[i / 2] >> i % 2 * 16); }
  FRAGMENT(a, i < 2 || (4 <= i && i < 6) ? groupID : groupID + 8, threadID_in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0))
  FRAGMENT(b, threadID_in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0), groupID)
};
struct BF16K16 : F16K16 {
  static double element(const unsigned* words, int i) { return __uint_as_float(words[i / 2] >> i % 2 * 16 << 16); }
};

// The manual leaves the rounding open, and tensor cores are known to cut bits off. This takes the worse of the two.
static inline void narrow(double sum, int& result) { result = (int)sum; }
static inline void narrow(double sum, float& result) {
  result = (float)sum;
  if (__builtin_fabs(result) > __builtin_fabs(sum)) result = __uint_as_float(__float_as_uint(result) - 1);
}

template <class Shape, class Sum>
static void __attribute__((noinline)) mma(Sum* const (&d)[4], const unsigned* a, const unsigned* b, const Sum* c) {
  constexpr int K = Shape::K, IN_A = 16 * K / 32, IN_B = K * 8 / 32;
  static double A[16][K], B[K][8];
  unsigned mine[6], laneid = threadIdx.x % 32;
  __builtin_memcpy(mine, a, IN_A / Shape::PER_WORD * 4);
  __builtin_memcpy(mine + 4, b, IN_B / Shape::PER_WORD * 4);
  const unsigned* all = shim_offer(mine, sizeof mine, 32);
  for (int lane = 0; laneid == 31 && lane < 32; lane++) {  // the last lane runs first, and does this for the others
    for (int i = 0; i < IN_A; i++) A[Shape::a(lane, i).row][Shape::a(lane, i).col] = Shape::element(all + lane * OFFER, i);
    for (int i = 0; i < IN_B; i++) B[Shape::b(lane, i).row][Shape::b(lane, i).col] = Shape::element(all + lane * OFFER + 4, i);
  }
  for (int i = 0; i < 4; i++) {
    Place place = accumulator(laneid, shim_fault == WRONG_MMA ? i ^ 1 : i);
    double sum = c[i];
    for (int k = 0; k < K; k++) sum += A[place.row][k] * B[k][place.col];
    narrow(sum, *d[i]);
  }
}

#define MMA(variant, Shape, Sum, A_WORDS, B_WORDS)                                                                      \
  static inline void mma_sync_aligned_##variant(Sum& d0, Sum& d1, Sum& d2, Sum& d3, const unsigned (&a)[A_WORDS],      \
                                                const unsigned (&b)[B_WORDS], const Sum (&c)[4]) {                      \
    mma<Shape, Sum>({&d0, &d1, &d2, &d3}, a, b, c);                                                                     \
  }
MMA(m16n8k16_row_col_s32_s8_s8_s32, S8K16, int, 2, 1)
MMA(m16n8k32_row_col_s32_s8_s8_s32, S8K32, int, 4, 2)
MMA(m16n8k16_row_col_f32_f16_f16_f32, F16K16, float, 4, 2)
MMA(m16n8k16_row_col_f32_bf16_bf16_f32, BF16K16, float, 4, 2)

// Shared arrays are static here, so 32 bits reach them from any other static variable.
static char shared_origin;
static inline unsigned __cvta_generic_to_shared(const void* address) { return (const char*)address - &shared_origin; }

// Lanes 8m to 8m + 7 give the addresses of the rows of matrix m. Four adjacent lanes receive a row, or a column.
template <bool TRANS> static void __attribute__((noinline)) ldmatrix(unsigned* const (&d)[4], unsigned address) {
  if ((unsigned long)(&shared_origin + (int)address) % 16) __builtin_trap();
  const unsigned* all = shim_offer(&address, sizeof address, 32);
  int laneid = threadIdx.x % 32;
  for (int m = 0; m < 4; m++) {
    auto element = [&](int row, int col) -> unsigned {
      unsigned long start = (unsigned long)&shared_origin + (int)all[(8 * m + row) * OFFER];
      return ((const volatile unsigned short*)start)[col];
    };
    bool by_column = TRANS && shim_fault != WRONG_LDMATRIX;
    int line = laneid / 4, first = laneid % 4 * 2;
    *d[m] = by_column ? element(first, line) | element(first + 1, line) << 16
                      : element(line, first) | element(line, first + 1) << 16;
  }
}

#define LDMATRIX(variant, TRANS)                                                                                        \
  static inline void ldmatrix_sync_aligned_##variant(unsigned& d0, unsigned& d1, unsigned& d2, unsigned& d3,           \
                                                     const unsigned (&address)[1]) {                                    \
    ldmatrix<TRANS>({&d0, &d1, &d2, &d3}, address[0]);                                                                  \
  }
LDMATRIX(m8n8_x4_shared_b16, false)
LDMATRIX(m8n8_x4_trans_shared_b16, true)
