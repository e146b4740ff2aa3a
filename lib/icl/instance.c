#include "icl/instance.h"

#include "base/arith.h"
#include "base/random.h"

enum { PART_TOKENS = 256 };

/* In a short row a part takes at most half, so that one demonstration always fits. */
int64_t instance_part_length(const InstanceRules *rules, int32_t paragraph) {
    return min64(paragraph_length(rules->paragraphs, paragraph) + 1, min64(PART_TOKENS, rules->row_length / 2));
}

bool instance_part_ids(const InstanceRules *rules, int32_t paragraph, Ids *ids, Error *err) {
    return paragraph_ids(rules->paragraphs, paragraph, instance_part_length(rules, paragraph) - 1, ids, err) &&
           ids_append(ids, &rules->newline, 1, err);
}

void instance_make(Instance *instance, const InstanceRules *rules, int32_t query, const int32_t *neighbours, int most) {
    const uint64_t key = random_bits(random_bits((uint64_t)rules->seed, RANDOM_INSTANCE_ORDER), (uint64_t)query);
    int shots = 0;
    int64_t room = rules->row_length - instance_part_length(rules, query);
    while (shots < most && neighbours[shots] >= 0 && (room -= instance_part_length(rules, neighbours[shots])) >= 0)
        shots++;
    for (int i = 0; i < shots; i++)
        instance->paragraphs[i] =
            neighbours[rules->order == ORDER_SHUFFLED ? random_permute(key, i, shots) : shots - 1 - i];
    instance->paragraphs[instance->shots = shots] = query;
    instance->score = NAN;
}

bool instance_ids(const Instance *instance, const InstanceRules *rules, Ids *ids, Error *err) {
    bool ok = true;
    for (int i = 0; ok && i <= instance->shots; i++) ok = instance_part_ids(rules, instance->paragraphs[i], ids, err);
    return ok;
}
