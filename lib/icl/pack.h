/* One invocation of pack-icl. pack.c opens what it needs and sums up, icl_rows.c and lm_rows.c make the rows. */
#pragma once

#include "data/dataset.h"
#include "data/print.h"
#include "icl/filter.h"
#include "icl/retriever.h"
#include "model/device.h"

typedef enum { MODE_MIXED, MODE_ICL, MODE_LM } PackMode;
typedef enum { LOSS_ALL, LOSS_QUERY } LossRange;

typedef struct {
    PackMode mode;
    ParagraphRules paragraphs;
    bool print_paragraphs, json;

    RetrieverKind retriever;
    const char *encoder, *embeddings, *neighbours, *filter, *lm;
    int64_t row_length, shots, budget, seed;
    InstanceOrder order;
    LossRange loss;
    double threshold;
    int64_t most_rows[ROW_KINDS]; /* for training; 0 is no limit */
    int64_t part, parts;          /* the first from 0 */
    DeviceOptions device;
} PackOptions;

/* Reads the streams, and writes packed rows to standard output. */
bool pack_icl(const PackOptions *options, char *const *paths, int count, Error *err);

typedef struct {
    const PackOptions *options;
    StreamReader *in; /* NULL if the rows are all from `lm` */
    Dataset lm;
    Paragraphs paragraphs;
    ModelFile *encoder, *filter_model;
    NpyMatrix matrix;
    Device *device;
    File out;
    StreamWriter *writer; /* NULL for JSON */
    Printer printer;

    int64_t rows[SPLIT_COUNT][ROW_KINDS], tokens, queries, shots, lonely, filtered, unproved;
} Packing;

/* `members` is for Printer.members. */
bool packing_put(Packing *packing, const Record *record, const char *members, Error *err);

/* Whether the training split has all the rows of this kind that it may. */
bool packing_is_full(const Packing *packing, Split split, RowKind kind);

bool pack_icl_rows(Packing *packing, Error *err);
bool pack_lm_rows(Packing *packing, Error *err);
