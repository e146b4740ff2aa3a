/* An instance: some neighbours of a paragraph, and then that paragraph, the query. Each ends in a newline. */
#pragma once

#include "icl/best.h"
#include "icl/paragraphs.h"

typedef enum { ORDER_FARTHEST, ORDER_SHUFFLED } InstanceOrder;

typedef struct {
    const Paragraphs *paragraphs;
    int64_t row_length, seed;
    InstanceOrder order;
    int32_t newline;
} InstanceRules;

typedef struct {
    int shots;                         /* 0 if the query has no neighbour */
    int32_t paragraphs[MAX_SHOTS + 1]; /* in the row's order, and so the query's last */
    double score;                      /* the filter's, or NaN */
} Instance;

/* Drops the farthest of the neighbours, which end at -1 or after `most`, until the rest fit. */
void instance_make(Instance *instance, const InstanceRules *rules, int32_t query, const int32_t *neighbours, int most);

/* A paragraph as it stands in any instance, with its newline: its count of ids, and those appended. */
int64_t instance_part_length(const InstanceRules *rules, int32_t paragraph);
bool instance_part_ids(const InstanceRules *rules, int32_t paragraph, Ids *ids, Error *err);

bool instance_ids(const Instance *instance, const InstanceRules *rules, Ids *ids, Error *err);
