/* A task's data file, as objects with named fields. */
#pragma once

#include "base/json.h"
#include "base/lines.h"

/* A labelled line is its `label`, white space, and its `text`. CSV and TSV name their fields in their first row. */
typedef enum { RECORDS_JSONL, RECORDS_CSV, RECORDS_TSV, RECORDS_LABELLED } RecordFormat;
#define RECORD_FORMAT_CHOICES "jsonl|csv|tsv|labelled"

/* Loads a file of at most 1 GiB as UTF-8. One that is not UTF-8 is in `encoding`, or if that is NULL, refused. */
bool records_load_text(const char *path, const char *encoding, Buffer *text, Error *err);

/* Sets `enough` to end the reading early. */
typedef bool RecordVisit(void *context, const Json *record, int64_t line, bool *enough, Error *err);

/* A name that ends in .jsonl, .csv or .tsv goes over `format`. An error, the visit's too, gains its file and line, and
   a file of no records is one. */
bool records_each(const char *path, RecordFormat format, const char *encoding, RecordVisit *visit, void *context,
                  Error *err);

/* Ends an error about a missing field with those that the record has. Returns false. */
bool record_lists_fields(const Json *record, Error *err);

/* The text of a string, a number or a truth value; otherwise NULL in `start`. */
Span record_text(Json *value);
