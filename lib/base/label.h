/* Numbers as people read them. A Label is returned by value: printf("%s", label_count(n).text). */
#pragma once

#include <stdint.h>

typedef struct {
    char text[64];
} Label;

Label label_count(int64_t count);                     /* 1,204,224 */
Label label_counted(int64_t count, const char *noun); /* 1 shard, 1,024 shards */
Label label_bytes(double bytes);                      /* 1.5 GiB */
Label label_duration(double seconds);                 /* 42s, 3m05s, 2h10m, 4d03h */
Label label_real(double value);                       /* the fewest digits that read back as `value` */
Label label_hex(uint64_t value);                      /* always 16 digits */
