/* A query adds up its words' postings, the rarest word first, which gives each paragraph that it meets a bound on that
   part of its score. Promising paragraphs are then scored in full from their own words. The commonest words have the
   longest postings and the least to add, so once they cannot lift a paragraph past those found, they are not read. */
#include "icl/bm25.h"

#include "base/arith.h"
#include "icl/best.h"
#include "icl/word_index.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { FIRST_POSTINGS = 1000, QUERIES_A_TASK = 16, POSTINGS_A_SCORING = 50 };

/* Reading stops when the rest could add less than this share of the bar. Nearer to 1, too many need a full score. */
#define REST_SHARE 0.5
#define ROUNDING 1.0001

typedef struct {
    int32_t word, having;
    float weight, rest; /* the most that this word and all commoner ones can add */
} Term;

/* A thread's own. Between queries, sums and repeats are zeros. */
typedef struct {
    float *sums; /* for each paragraph; minus infinity once it has been scored */
    int32_t *met;
    uint8_t *repeats; /* for each word, in the query */
    Term *terms;
} Scratch;

struct Bm25 {
    WordIndex index;
    int64_t budget;
    Pool *pool;
    Scratch scratch[];
};

typedef struct {
    const WordIndex *index;
    Scratch own;
    int32_t paragraph;
    int64_t met, terms, next, left; /* the last: of the budget */
    bool cut;                       /* a word was read in part */
    Best best;
} Query;

static int rarest_first(const void *left, const void *right) {
    const Term *a = left, *b = right;
    return a->having != b->having ? a->having - b->having : a->word - b->word;
}

static void list_terms(Query *query) {
    const WordIndex *index = query->index;
    Term *terms = query->own.terms;
    for (int64_t i = index->starts[query->paragraph]; i < index->starts[query->paragraph + 1]; i++) {
        const int32_t word = ((const int32_t *)index->words.data)[i];
        const Word *entry = &index->by_word[word];
        query->own.repeats[word] = ((const uint8_t *)index->counts.data)[i];
        terms[query->terms++] = (Term){word, (int32_t)(entry[1].start - entry->start),
                                       (float)query->own.repeats[word] * entry->idf / UINT8_MAX};
    }
    qsort(terms, (size_t)query->terms, sizeof *terms, rarest_first);
    terms[query->terms].rest = 0;
    for (int64_t i = query->terms - 1; i >= 0; i--)
        terms[i].rest = terms[i + 1].rest + terms[i].weight * (float)index->by_word[terms[i].word].most;
}

/* Of a word that the budget cannot cover, each query reads a stretch of its own. */
static void read_term(Query *query) {
    const Term term = query->own.terms[query->next++];
    const int64_t count = min64(term.having, query->left),
                  first = query->index->by_word[term.word].start + query->paragraph % (term.having - count + 1);
    const int32_t *postings = query->index->postings + first;
    const uint8_t *impacts = query->index->impacts + first;
    float *sums = query->own.sums;
    int32_t *met = query->own.met + query->met;
    for (int64_t i = 0; i < count; i++) {
        const float sum = sums[ *met = postings[i]];
        met += sum == 0;
        sums[postings[i]] = sum + term.weight * (float)impacts[i];
    }
    query->met = met - query->own.met, query->left -= count, query->cut |= count < term.having;
}

static void score(Query *query, int32_t paragraph) {
    const WordIndex *index = query->index;
    const int32_t *words = (const int32_t *)index->words.data;
    const uint8_t *counts = (const uint8_t *)index->counts.data;
    double sum = 0;
    for (int64_t i = index->starts[paragraph]; i < index->starts[paragraph + 1]; i++) {
        const int repeats = query->own.repeats[words[i]];
        if (repeats)
            sum += repeats * (double)index->by_word[words[i]].idf * counts[i] /
                   (counts[i] + (double)index->norms[paragraph]);
    }
    query->own.sums[paragraph] = -INFINITY;
    best_offer(&query->best, (float)sum, paragraph); /* so that the order of the words decides no tie */
}

static void score_likeliest(Query *query, int count) {
    Best likeliest;
    likeliest.count = 0, likeliest.capacity = (int)min64(count, MAX_SHOTS);
    float bar = 0;
    for (int64_t i = 0; i < query->met; i++) {
        const float sum = query->own.sums[query->own.met[i]];
        if (sum > bar) best_offer(&likeliest, sum, query->own.met[i]), bar = (float)fmax(0, best_bar(&likeliest));
    }
    for (int i = 0; i < likeliest.count; i++) score(query, likeliest.items[i].id);
}

/* Scores all that could still get in. Returns whether that proves the answer. */
static bool score_rest(Query *query, int64_t most) {
    const double rest = query->own.terms[query->next].rest;
    if (query->cut || (rest > 0 && rest * ROUNDING >= best_bar(&query->best))) return false;
    for (int64_t i = 0; i < query->met; i++) {
        const float sum = query->own.sums[query->own.met[i]];
        if (sum < 0 || (sum + rest) * ROUNDING < best_bar(&query->best)) continue;
        if (!most--) return false;
        score(query, query->own.met[i]);
    }
    return true;
}

static bool search(Query *query) {
    const int64_t budget = query->left, shots = query->best.capacity;
    const Term *terms = query->own.terms;
    list_terms(query);
    query->own.sums[query->paragraph] = -INFINITY;
    while (query->next < query->terms && query->left &&
           (query->met < shots || budget - query->left + terms[query->next].having <= FIRST_POSTINGS))
        read_term(query);
    score_likeliest(query, 2 * (int)shots);
    while (query->next < query->terms && terms[query->next].rest > REST_SHARE * best_bar(&query->best) &&
           terms[query->next].having <= query->left)
        read_term(query);
    score_likeliest(query, 4 * (int)shots);
    const bool proved = score_rest(query, budget / POSTINGS_A_SCORING);

    query->own.sums[query->paragraph] = 0;
    for (int64_t i = 0; i < query->met; i++) query->own.sums[query->own.met[i]] = 0;
    for (int64_t i = 0; i < query->terms; i++) query->own.repeats[terms[i].word] = 0;
    return proved;
}

typedef struct {
    Bm25 *bm25;
    const int32_t *queries;
    int64_t count;
    int shots;
    int32_t *neighbours;
    atomic_long unproved;
} Finding;

static void find_some(void *context, int64_t task, int thread) {
    Finding *finding = context;
    for (int64_t i = task * QUERIES_A_TASK; i < min64(finding->count, (task + 1) * QUERIES_A_TASK); i++) {
        Query query = {&finding->bm25->index, finding->bm25->scratch[thread], finding->queries[i],
                       .left = finding->bm25->budget, .best.capacity = finding->shots};
        if (!search(&query)) finding->unproved++;
        best_ids(&query.best, finding->neighbours + i * finding->shots);
    }
}

int64_t bm25_find(Bm25 *bm25, const int32_t *queries, int64_t count, int shots, int32_t *neighbours) {
    Finding finding = {bm25, queries, count, shots, neighbours};
    pool_run(bm25->pool, ceil_div(count, QUERIES_A_TASK), find_some, &finding);
    return finding.unproved;
}

Bm25 *bm25_new(const Paragraphs *paragraphs, Members members, int64_t budget, Pool *pool, Error *err) {
    Bm25 *bm25 = memory_new(1, sizeof *bm25 + (size_t)pool_threads(pool) * sizeof(Scratch), err);
    if (!bm25) return NULL;
    bm25->budget = budget ? budget : INT64_MAX / 2, bm25->pool = pool;
    bool ok = word_index_new(&bm25->index, paragraphs, members, err);
    for (Scratch *own = bm25->scratch; ok && own < bm25->scratch + pool_threads(pool); own++) {
        *own = (Scratch){memory_new((size_t)members.count, sizeof(float), err),
                         memory_new((size_t)members.count + 1, sizeof(int32_t), err),
                         memory_new((size_t)bm25->index.word_count, 1, err),
                         memory_new((size_t)bm25->index.most_words + 1, sizeof(Term), err)};
        ok = own->sums && own->met && own->repeats && own->terms;
    }
    return ok ? bm25 : (bm25_free(bm25), NULL);
}

void bm25_free(Bm25 *bm25) {
    if (!bm25) return;
    for (Scratch *own = bm25->scratch; own < bm25->scratch + pool_threads(bm25->pool); own++)
        free(own->sums), free(own->met), free(own->repeats), free(own->terms);
    word_index_free(&bm25->index);
    free(bm25);
}
