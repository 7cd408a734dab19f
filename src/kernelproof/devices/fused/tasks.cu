// Runs a list of tasks in one launch. `executor.py` puts the constants and `struct Task` before this text.
//
// A block works on one tile of one matrix. Its threads lie side by side along a row, `1 << lane_bits` of them, and
// the rest take further rows. Each thread has N columns, whose codes it reads once for all its rows.

struct Parameter {
  long long blocks;
  int* flags;
  Task tasks[MOST_TASKS];  // Those that are not used have a first block that is never reached.
};

template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  T item[N];
};

// An integer that sorts as the value of these bits does. The same steps stand in `intervals.sort_keys`.
template <typename T>
__device__ inline T sort_key(T bits, T flipped_if_negative, bool is_fnuz) {
  const T key = bits < 0 ? bits ^ flipped_if_negative : bits;
  if (sizeof(T) == 1 && is_fnuz) return bits == -128 ? bits : key + (bits < 0);
  return key;
}

// Writes or compares a thread's columns where they are neighbours in the table too. All pointers are to its first one.
// It loads several rows before it uses any, or the memory would wait for each row's code, and then for the table.
template <int WORDS, int MODE>
__device__ bool run_rows(char* data, long long row_bytes, const char* table, long long table_bytes, const int* row_codes,
                         long long top, int height, int step) {
  typedef Pack<long long, WORDS> Words;
  long long difference = 0;
  data += top * row_bytes;
  for (int row = 0; row < height; row += ROWS_AT_ONCE * step) {
    Words actual[ROWS_AT_ONCE], listed[ROWS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < ROWS_AT_ONCE; ++i) {
      const int own = row + i * step < height ? row + i * step : row;  // A row past the end stands for the first again.
      if (MODE != WRITE) actual[i] = *(const Words*)(data + own * row_bytes);
      listed[i] = *(const Words*)(table + (row_codes ? row_codes[top + own] : top + own) * table_bytes);
    }
#pragma unroll
    for (int i = 0; i < ROWS_AT_ONCE; ++i) {
      if (MODE == WRITE && row + i * step < height) *(Words*)(data + (row + i * step) * row_bytes) = listed[i];
#pragma unroll
      for (int word = 0; MODE != WRITE && word < WORDS; ++word) difference |= actual[i].item[word] ^ listed[i].item[word];
    }
  }
  return difference != 0;
}

template <typename T, int N, bool IS_VECTORISED, int MODE>
__device__ bool run_tile(const Task& task, long long tile) {
  typedef Pack<T, N> Items;
  const int lanes = 1 << task.lane_bits, lane = threadIdx.x & (lanes - 1);
  const long long across = tile % task.tiles_across, rest = tile / task.tiles_across;
  const long long batch = rest / task.tiles_down, top = rest % task.tiles_down * task.tile_height;
  const long long bottom = top + task.tile_height < task.height ? top + task.tile_height : task.height;
  const long long first = across * lanes * N + (IS_VECTORISED ? lane * N : lane);
  if (first >= task.width) return false;

  const int* row_codes = task.row_map ? (const int*)task.row_map + batch * task.row_map_stride : nullptr;
  const int* column_codes = task.column_map ? (const int*)task.column_map + batch * task.column_map_stride : nullptr;
  long long offsets[N];
  unsigned codes[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    // A column past the end stands for the last one again, which changes nothing.
    const long long wanted = first + (IS_VECTORISED ? i : i * lanes);
    const long long column = IS_VECTORISED || wanted < task.width ? wanted : task.width - 1;
    offsets[i] = column * task.column_stride;
    codes[i] = column_codes ? column_codes[column] : column;
  }
  // Columns that are neighbours in the table too take one load. So they are without a map, and within a head that has one.
  bool copies_rows = IS_VECTORISED && codes[0] % N == 0 && (task.table | task.table_stride * sizeof(T)) % sizeof(Items) == 0;
#pragma unroll
  for (int i = 1; i < N; ++i) copies_rows &= codes[i] == codes[0] + i;
  const long long own_top = top + (threadIdx.x >> task.lane_bits);
  if (copies_rows && task.table && MODE != FIND_OUTSIDE) {
    return run_rows<sizeof(Items) / 8, MODE>((char*)((T*)task.data + batch * task.batch_stride + first),
                                             task.row_stride * sizeof(T), (const char*)((const T*)task.table + codes[0]),
                                             task.table_stride * sizeof(T), row_codes, own_top, bottom - own_top,
                                             THREADS >> task.lane_bits);
  }

  bool found = false;
#pragma unroll 2
  for (long long row = own_top; row < bottom; row += THREADS >> task.lane_bits) {
    T* line = (T*)task.data + batch * task.batch_stride + row * task.row_stride;
    const long long table_row = (row_codes ? row_codes[row] : row) * task.table_stride;
    Items actual, listed;
    if (MODE != WRITE && IS_VECTORISED) actual = *(const Items*)(line + first);
    if (MODE != WRITE && !IS_VECTORISED) {
#pragma unroll
      for (int i = 0; i < N; ++i) actual.item[i] = line[offsets[i]];
    }
    if (!task.table) {
#pragma unroll
      for (int i = 0; i < N; ++i) listed.item[i] = task.value;
    } else if (copies_rows) {
      listed = *(const Items*)((const T*)task.table + table_row + codes[0]);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) listed.item[i] = ((const T*)task.table + table_row)[codes[i]];
    }
    if (MODE == WRITE && IS_VECTORISED) *(Items*)(line + first) = listed;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (MODE == WRITE && !IS_VECTORISED) line[offsets[i]] = listed.item[i];
      if (MODE == FIND_DIFFERENT) found |= actual.item[i] != listed.item[i];
      if (MODE == FIND_OUTSIDE) {
        const T key = sort_key<T>(actual.item[i], task.value, task.is_fnuz);
        const T distance = (unsigned long long)key - listed.item[i];  // It wraps around.
        found |= distance > ((const T*)task.limits + table_row)[codes[i]];
      }
    }
  }
  return found;
}

template <typename T, int N, int MODE>
__device__ bool run_mode(const Task& task, long long tile) {
  return task.is_vectorised ? run_tile<T, N, true, MODE>(task, tile) : run_tile<T, N, false, MODE>(task, tile);
}

template <typename T>
__device__ bool run_type(const Task& task, long long tile) {
  constexpr int N = VECTOR_BYTES / sizeof(T) < MOST_COLUMNS ? VECTOR_BYTES / sizeof(T) : MOST_COLUMNS;
  if ((ITEMSIZES & sizeof(T)) == 0) return false;
  if (IS_WRITING) return run_mode<T, N, WRITE>(task, tile);
  return task.mode == FIND_OUTSIDE ? run_mode<T, N, FIND_OUTSIDE>(task, tile) : run_mode<T, N, FIND_DIFFERENT>(task, tile);
}

extern "C" __global__ void __launch_bounds__(THREADS) kernelproof(const Parameter given) {
  for (long long block = blockIdx.x; block < given.blocks; block += gridDim.x) {
    int number = 0;
    while (number + 1 < MOST_TASKS && given.tasks[number + 1].first_block <= block) ++number;
    const Task task = given.tasks[number];
    const long long tile = block - task.first_block;
    bool found = false;
    if (task.itemsize == 1) found = run_type<signed char>(task, tile);
    if (task.itemsize == 2) found = run_type<short>(task, tile);
    if (task.itemsize == 4) found = run_type<int>(task, tile);
    if (task.itemsize == 8) found = run_type<long long>(task, tile);
    if (found) given.flags[task.flag] = 1;
  }
}
