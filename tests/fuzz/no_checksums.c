/* Preloaded, this makes every checksum 0, so that a changed input gets past it to the parser behind. pack-icl, which
   makes some of the first inputs, tells paragraphs apart by unseeded hashes. For it, a paragraph's size stands in. */
#include <errno.h>
#include <string.h>
#include <xxhash.h>

XXH64_hash_t XXH3_64bits_withSeed(const void *data, size_t size, XXH64_hash_t seed) {
    return !seed && strcmp(program_invocation_short_name, "pack-icl") == 0 ? 2 * size : 0;
}

XXH64_hash_t XXH3_64bits_digest(const XXH3_state_t *state) { return 0; }
