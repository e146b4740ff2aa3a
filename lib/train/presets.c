#include "train/presets.h"

#include "base/embedded.h"
#include "train/options.h"

#include <stdio.h>
#include <string.h>

extern const EmbeddedFile PRESET_FILES[];

static bool read_one(Settings *settings, const char *name, Error *err) {
    const EmbeddedFile *file = embedded_find(PRESET_FILES, name);
    return file ? settings_from_text(settings, TRAIN_OPTIONS, file->name, file->text, err)
                : embedded_refuse(PRESET_FILES, "preset", name, err);
}

bool preset_read(Settings chain[PRESET_DEPTH], const char *name, Error *err) {
    TrainOptions own = {0};
    return read_one(&chain[1], name, err) && settings_apply(&chain[1], &own, err) &&
           (!own.preset || read_one(&chain[0], own.preset, err));
}

void presets_print(void) {
    for (const EmbeddedFile *file = PRESET_FILES; file->name; file++)
        printf("%-12s%.*s\n", file->name, (int)strcspn(file->text + 1, "\n"), file->text + 1);
}
