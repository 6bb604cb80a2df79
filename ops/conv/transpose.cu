// Transposes each matrix of a batch through shared memory. Item, ROWS and COLUMNS (of a tile) are given before this.

extern "C" __global__ void __launch_bounds__(256)
    transpose(const Item* __restrict__ source, Item* __restrict__ target, long long rows, long long columns) {
    // The extra column spreads a column of the tile over the banks.
    __shared__ Item tile[ROWS][COLUMNS + (sizeof(Item) == 2 ? 2 : 1)];
    unsigned across = (columns + COLUMNS - 1) / COLUMNS, down = (rows + ROWS - 1) / ROWS;
    long long matrix = blockIdx.x / (across * down) * rows * columns;
    long long top = (long long)(blockIdx.x / across % down) * ROWS, left = (long long)(blockIdx.x % across) * COLUMNS;
    int height = min(rows - top, (long long)ROWS), width = min(columns - left, (long long)COLUMNS);
    source += matrix + top * columns + left;
    target += matrix + left * rows + top;
#pragma unroll
    for (int start = 0; start < ROWS * COLUMNS; start += 256) {
        int row = (start + threadIdx.x) / COLUMNS, column = (start + threadIdx.x) % COLUMNS;
        if (row < height && column < width) tile[row][column] = source[row * columns + column];
    }
    __syncthreads();
#pragma unroll
    for (int start = 0; start < ROWS * COLUMNS; start += 256) {
        int column = (start + threadIdx.x) / ROWS, row = (start + threadIdx.x) % ROWS;
        if (row < height && column < width) target[column * rows + row] = tile[row][column];
    }
}
