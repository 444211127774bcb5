/* Stands in for NCCL. A collective is over by the time that it returns.
 *
 * With `mock_moves_data`, ranks send each other files in the folder MOCK_GPU_MAIL, so a send never waits.
 * Without, nothing is sent, and one process can be rank 0 of any world.
 */
#define _GNU_SOURCE
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "mock.h"

/* NCCL's own numbers. */
enum result { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum operation { SUM, PRODUCT, MAX, MIN, MEAN };
enum dtype { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, DTYPES = 12 };
static const size_t ITEM_BYTES[DTYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
typedef struct { uint64_t words[16]; } unique_id;

#define TRY(call) do { int result = (call); if (result) return result; } while (0)

enum kind { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL, BROADCAST, SEND, KINDS };
long mock_collectives;
long mock_elements[KINDS][DTYPES]; /* the counts that the calls were given */

static size_t note(enum kind kind, size_t count, enum dtype dtype) {
    COUNT(mock_collectives, 1);
    COUNT(mock_elements[kind][dtype], count);
    return count * ITEM_BYTES[dtype];
}

/* ---- Messages ---- */

struct comm {
    uint64_t id;
    int size, rank, splits;
    long *sent, *received; /* for each peer, which keeps the messages between two ranks in order */
};

enum { POLL_MICROSECONDS = 500, PATIENCE_POLLS = 600000 };

static void name_message(char *path, struct comm *comm, int from, int to, long number) {
    snprintf(path, PATH_MAX, "%s/%lx-%d-%d-%ld", getenv("MOCK_GPU_MAIL"), comm->id, from, to, number);
}

static int send_to(struct comm *comm, int peer, const void *data, size_t bytes) {
    if (!mock_moves_data) return SUCCESS;
    char path[PATH_MAX], draft[PATH_MAX];
    name_message(draft, comm, comm->rank, peer, -1);
    name_message(path, comm, comm->rank, peer, comm->sent[peer]++);
    FILE *file = fopen(draft, "w");
    if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file) || rename(draft, path)) return SYSTEM_ERROR;
    return SUCCESS;
}

/* A message of another size, on which NCCL would hang or give garbage, is an error. */
static int receive_from(struct comm *comm, int peer, void *data, size_t bytes) {
    if (!mock_moves_data) return SUCCESS;
    char path[PATH_MAX];
    name_message(path, comm, peer, comm->rank, comm->received[peer]++);
    FILE *file;
    for (int polls = 0; !(file = fopen(path, "r")); polls++) {
        if (polls == PATIENCE_POLLS) return REMOTE_ERROR;
        usleep(POLL_MICROSECONDS);
    }
    int fits = fread(data, 1, bytes, file) == bytes && fgetc(file) == EOF;
    fclose(file);
    unlink(path);
    return fits ? SUCCESS : INVALID_USAGE;
}

/* Each rank gets `bytes` of `data`, from `step` further on than the rank before it. */
static int send_to_all(struct comm *comm, const char *data, size_t step, size_t bytes) {
    for (int peer = 0; peer < comm->size; peer++) TRY(send_to(comm, peer, data + peer * step, bytes));
    return SUCCESS;
}

static int receive_from_all(struct comm *comm, char *data, size_t bytes) {
    for (int peer = 0; peer < comm->size; peer++) TRY(receive_from(comm, peer, data + peer * bytes, bytes));
    return SUCCESS;
}

/* ---- Arithmetic. Each step rounds to the dtype, as NCCL's rings do ---- */

#define COMBINED(a, b) \
    (operation == PRODUCT ? a * b : operation == MAX ? (a > b ? a : b) : operation == MIN ? (a < b ? a : b) : a + b)

#define COMBINE_AS(type)                                       \
    for (size_t i = 0; i < count; i++) {                       \
        type a = ((type *)total)[i], b = ((type *)term)[i];    \
        ((type *)total)[i] = COMBINED(a, b) / (type)divisor;   \
    }                                                          \
    return SUCCESS

union float_bits { float number; uint32_t bits; };

static float from_bfloat16(uint16_t bits) { return (union float_bits){.bits = (uint32_t)bits << 16}.number; }

static uint16_t to_bfloat16(float number) {
    uint32_t bits = (union float_bits){number}.bits;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; /* to nearest, and ties to even */
}

static int combine(void *total, void *term, size_t count, enum dtype dtype, enum operation operation, int divisor) {
    switch (dtype) {
    case INT8: COMBINE_AS(int8_t);
    case UINT8: COMBINE_AS(uint8_t);
    case INT32: COMBINE_AS(int32_t);
    case INT64: COMBINE_AS(int64_t);
    case FLOAT16: COMBINE_AS(_Float16);
    case FLOAT32: COMBINE_AS(float);
    case FLOAT64: COMBINE_AS(double);
    case BFLOAT16:
        for (size_t i = 0; i < count; i++) {
            float a = from_bfloat16(((uint16_t *)total)[i]), b = from_bfloat16(((uint16_t *)term)[i]);
            ((uint16_t *)total)[i] = to_bfloat16(COMBINED(a, b) / divisor);
        }
        return SUCCESS;
    default: return INVALID_USAGE;
    }
}

static int receive_reduced(struct comm *comm, void *total, size_t count, enum dtype dtype, enum operation operation) {
    if (!mock_moves_data) return SUCCESS;
    size_t bytes = count * ITEM_BYTES[dtype];
    void *term = malloc(bytes);
    int result = operation > MEAN ? INVALID_USAGE : receive_from(comm, 0, total, bytes);
    for (int peer = 1; peer < comm->size && !result; peer++) {
        int divisor = operation == MEAN && peer == comm->size - 1 ? comm->size : 1;
        result = receive_from(comm, peer, term, bytes);
        if (!result) result = combine(total, term, count, dtype, operation, divisor);
    }
    free(term);
    return result;
}

/* ---- Communicators ---- */

static struct comm *new_comm(uint64_t id, int size, int rank) {
    struct comm *comm = malloc(sizeof *comm);
    *comm = (struct comm){id, size, rank, 0, calloc(size, sizeof(long)), calloc(size, sizeof(long))};
    return comm;
}

int ncclGetUniqueId(unique_id *id) { return getrandom(id, sizeof *id, 0) < 0 ? SYSTEM_ERROR : SUCCESS; }
int ncclCommGetAsyncError(struct comm *comm, int *error) { *error = SUCCESS; return SUCCESS; }
int ncclCommCount(struct comm *comm, int *size) { *size = comm->size; return SUCCESS; }
int ncclCommUserRank(struct comm *comm, int *rank) { *rank = comm->rank; return SUCCESS; }

int ncclCommInitRankConfig(struct comm **comm, int size, unique_id id, int rank) {
    *comm = new_comm(id.words[0], size, rank);
    return SUCCESS;
}

/* The ranks of one colour form a group, in the order of their keys. A negative colour joins none. */
int ncclCommSplit(struct comm *parent, int colour, int key, struct comm **comm) {
    struct { int colour, key; } mine = {colour, key}, all[parent->size];
    memset(all, 0, sizeof all);
    TRY(send_to_all(parent, (char *)&mine, 0, sizeof mine));
    TRY(receive_from_all(parent, (char *)all, sizeof mine));
    int size = 0, rank = 0;
    for (int peer = 0; peer < parent->size; peer++) {
        size += all[peer].colour == colour;
        rank += all[peer].colour == colour && all[peer].key < key;
    }
    uint64_t id = (parent->id * 1000003 + ++parent->splits) * 1000003 + colour;
    *comm = colour < 0 ? NULL : new_comm(id, size, rank);
    return SUCCESS;
}

/* ---- Collectives ---- */

int ncclAllReduce(void *in, void *out, size_t count, int dtype, int operation, struct comm *comm) {
    TRY(send_to_all(comm, in, 0, note(ALL_REDUCE, count, dtype)));
    return receive_reduced(comm, out, count, dtype, operation);
}

int ncclReduceScatter(void *in, void *out, size_t count, int dtype, int operation, struct comm *comm) {
    size_t bytes = note(REDUCE_SCATTER, count, dtype);
    TRY(send_to_all(comm, in, bytes, bytes));
    return receive_reduced(comm, out, count, dtype, operation);
}

int ncclReduce(void *in, void *out, size_t count, int dtype, int operation, int root, struct comm *comm) {
    TRY(send_to(comm, root, in, note(SEND, count, dtype)));
    return comm->rank == root ? receive_reduced(comm, out, count, dtype, operation) : SUCCESS;
}

int ncclAllGather(void *in, void *out, size_t count, int dtype, struct comm *comm) {
    size_t bytes = note(ALL_GATHER, count, dtype);
    TRY(send_to_all(comm, in, 0, bytes));
    return receive_from_all(comm, out, bytes);
}

int ncclAlltoAll(void *in, void *out, size_t count, int dtype, struct comm *comm) {
    size_t bytes = note(ALL_TO_ALL, count, dtype);
    TRY(send_to_all(comm, in, bytes, bytes));
    return receive_from_all(comm, out, bytes);
}

int ncclGather(void *in, void *out, size_t count, int dtype, int root, struct comm *comm) {
    size_t bytes = note(SEND, count, dtype);
    TRY(send_to(comm, root, in, bytes));
    return comm->rank == root ? receive_from_all(comm, out, bytes) : SUCCESS;
}

int ncclBroadcast(void *in, void *out, size_t count, int dtype, int root, struct comm *comm) {
    size_t bytes = note(BROADCAST, count, dtype);
    if (comm->rank == root) TRY(send_to_all(comm, in, 0, bytes));
    return receive_from(comm, root, out, bytes);
}

int ncclBcast(void *data, size_t count, int dtype, int root, struct comm *comm) {
    return ncclBroadcast(data, data, count, dtype, root, comm);
}

/* ---- Sends and receives. Within a group, the receives wait until all of its sends are out ---- */

static __thread int group_depth, deferred_count;
static __thread struct receive { struct comm *comm; int peer; void *data; size_t bytes; } *deferred;

int ncclSend(void *data, size_t count, int dtype, int peer, struct comm *comm) {
    return send_to(comm, peer, data, note(SEND, count, dtype));
}

int ncclRecv(void *data, size_t count, int dtype, int peer, struct comm *comm) {
    if (!group_depth) return receive_from(comm, peer, data, count * ITEM_BYTES[dtype]);
    deferred = reallocarray(deferred, deferred_count + 1, sizeof *deferred);
    deferred[deferred_count++] = (struct receive){comm, peer, data, count * ITEM_BYTES[dtype]};
    return SUCCESS;
}

int ncclGroupStart(void) { group_depth++; return SUCCESS; }

int ncclGroupEnd(void) {
    if (--group_depth) return SUCCESS;
    int count = deferred_count;
    deferred_count = 0;
    for (int i = 0; i < count; i++)
        TRY(receive_from(deferred[i].comm, deferred[i].peer, deferred[i].data, deferred[i].bytes));
    return SUCCESS;
}
