/* Each rank asks by emptying a file of its own. Rank 0 answers an empty file by replacing it with the id, and the asker
   removes it. So no id is ever read that was written before the question. */
#include "dist/rendezvous.h"

#include "base/file.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

enum { POLL_MICROSECONDS = 10000, ABSENT = -1 };

static const char ADVICE[] =
    "every rank must be running, see that folder, and belong to one launch; see lmpipe-ranks(7)";

typedef enum { NOT_ASKED, ANSWERED, DONE } RankState;

static Path file_of(const char *folder, const Launch *launch, int rank) {
    return path_join(folder, path_of(".launch-%s-%d", launch->tag.text, rank).text);
}

/* Returns the number of bytes read, or ABSENT. It opens the file, since NFS answers stat from a cache. */
static int64_t read_id(const char *path, char id[COMM_ID_BYTES]) {
    File file;
    Error ignored;
    if (!file_open(&file, path, O_RDONLY, &ignored)) return ABSENT;
    const int64_t size = file_read(&file, id, COMM_ID_BYTES, &ignored);
    file_close(&file);
    return size;
}

static bool ask(const char *folder, const char *path, Error *err) {
    File file;
    if (!folder_create(folder, err)) return false;
    if (!file_open(&file, path, O_WRONLY | O_CREAT | O_TRUNC, err)) return false;
    file_close(&file);
    return true;
}

static bool receive_id(const char *folder, const Launch *launch, Communicator *comm, Error *err) {
    const Path path = file_of(folder, launch, comm->rank);
    int64_t size = ABSENT;
    while (size != COMM_ID_BYTES && !comm->given_up()) {
        /* The question is put again if something has removed it, or the whole folder, while this rank waited. */
        if (size == ABSENT && !ask(folder, path.text, err)) return false;
        usleep(POLL_MICROSECONDS);
        size = read_id(path.text, comm->id);
    }
    unlink(path.text);
    if (size == COMM_ID_BYTES) return true;
    return fail(err, "rank 0 did not answer %s; %s", path.text, ADVICE);
}

static bool answer_if_asked(const char *path, const Communicator *comm, RankState *state, Error *err) {
    if (*state == DONE) return true;
    char found[COMM_ID_BYTES];
    const int64_t size = read_id(path, found);
    if (size == ABSENT && *state == ANSWERED) *state = DONE;
    if (size != 0) return true;
    *state = ANSWERED;
    return file_save(path, comm->id, COMM_ID_BYTES, err);
}

static bool send_id(const char *folder, const Launch *launch, const Communicator *comm, Error *err) {
    RankState *states = memory_new((size_t)comm->world_size, sizeof *states, err);
    bool ok = states && folder_create(folder, err);
    int first_waiting = 1;
    while (ok && first_waiting < comm->world_size) {
        for (int rank = first_waiting; ok && rank < comm->world_size; rank++)
            ok = answer_if_asked(file_of(folder, launch, rank).text, comm, &states[rank], err);
        while (first_waiting < comm->world_size && states[first_waiting] == DONE) first_waiting++;
        if (ok && comm->given_up()) ok = fail(err, "rank %d did not turn up in %s; %s", first_waiting, folder, ADVICE);
        usleep(POLL_MICROSECONDS);
    }
    free(states);
    return ok;
}

bool rendezvous_share_id(const char *folder, const Launch *launch, Communicator *comm, Error *err) {
    if (comm->rank == 0) return send_id(folder, launch, comm, err);
    return receive_id(folder, launch, comm, err);
}
