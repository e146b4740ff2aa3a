#include "train/presets.h"

#include "base/embedded.h"
#include "train/options.h"

extern const EmbeddedFile PRESET_FILES[];

static bool read_one(Settings *settings, const char *name, Error *err) {
    const EmbeddedFile *file = embedded_find(PRESET_FILES, name);
    if (!file) return embedded_refuse(PRESET_FILES, "preset", name, err);
    return settings_from_text(settings, TRAIN_OPTIONS, file->name, file->text, err);
}

bool preset_read(Preset *preset, const char *name, Error *err) {
    Settings *settings = &preset->own;
    for (int bases = 0;; bases++) {
        TrainOptions said = {0};
        if (!read_one(settings, name, err) || !settings_apply(settings, &said, err)) return false;
        if (!said.preset) return true;
        if (bases == MAX_BASES) return fail(err, "the preset %s has too many bases", preset->own.source);
        settings = &preset->bases[bases];
        name = said.preset;
    }
}

void preset_free(Preset *preset) {
    for (int i = 0; i < MAX_BASES; i++) settings_free(&preset->bases[i]);
    settings_free(&preset->own);
}

void presets_print(void) { embedded_print(PRESET_FILES); }
