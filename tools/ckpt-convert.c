/* ckpt-convert: write a model in another form. */
#include "base/progress.h"
#include "base/tool.h"
#include "ckpt/checkpoint.h"
#include "ckpt/hugging_face.h"
#include "ckpt/llmc.h"

typedef enum { TO_HF, TO_LLMC, TO_WEIGHTS } Form;

typedef struct {
    const char *output;
    Form to;
    Dtype dtype;
    bool force, json, quiet;
} Options;

#define FORM_CHOICES "hf|llmc|weights"

static const Option OPTIONS[] = {
    OPTION_GROUP("Options"),
    OPTION(Options, TEXT, output, "output", "PATH", "the folder or file to write", .letter = 'o'),
    OPTION(Options, CHOICE, to, "to", FORM_CHOICES, "a Hugging Face folder, llm.c's file, or weights alone (hf)"),
    OPTION(Options, CHOICE, dtype, "precision", "fp32|bf16", "of the values that are written (fp32)"),
    OPTION(Options, FLAG, force, "force", NULL, "replace what is there"),
    OPTION(Options, FLAG, json, "json", NULL, "print what was written as an object"),
    OPTION_QUIET(Options),
    {0},
};

static bool refuse_any(void *unused, const char *folder, const char *name, Error *err) {
    return fail(err, "%s is not empty; --force replaces the model in it", folder);
}

static bool check_output(const Options *opt, Error *err) {
    if (!path_exists(opt->output)) return true;
    if (path_is_pipe(opt->output) || path_is_folder(opt->output) != (opt->to == TO_HF))
        return fail(err, "%s is there, and is not a %s", opt->output, opt->to == TO_HF ? "folder" : "plain file");
    return opt->force || (opt->to == TO_HF ? folder_each(opt->output, refuse_any, NULL, err)
                                           : fail(err, "%s is there; --force replaces it", opt->output));
}

static void report(const Options *opt, const ModelFile *file) {
    note("wrote %s: %s from %s", opt->output, label_counted(file->params.parameters, "parameter").text,
         file->path.text);
    if (!opt->json) return;
    Json *json = json_object_new_object();
    json_put_text(json, "model", file->path.text);
    json_put_text(json, "path", opt->output);
    json_put_text(json, "to", choice_word(FORM_CHOICES, (int)opt->to).text);
    json_put_int(json, "parameters", file->params.parameters);
    json_print(json);
}

static bool run(const void *options, Invocation *call, Error *err) {
    static bool (*const EXPORTS[])(ModelFile *, const char *, Dtype, Error *) = {hugging_face_export, llmc_export,
                                                                                 checkpoint_export};
    const Options *opt = options;
    if (call->count != 1 || !opt->output) return fail_usage(err, "name one MODEL, and with -o where it is to go");
    if (strcmp(opt->output, "-") == 0)
        return fail_usage(err, "-o needs a path; a model is not written to standard output");
    ModelFile *file = check_output(opt, err) ? model_file_open(call->words[0], err) : NULL;
    const bool ok = file && EXPORTS[opt->to](file, opt->output, opt->dtype, err);
    if (ok) report(opt, file);
    model_file_close(file);
    return ok;
}

int main(int argc, char **argv) {
    static const Tool tool = {
        .name = "ckpt-convert",
        .usage = "MODEL -o PATH [OPTION...]",
        .summary = "Write a model for transformers, for llm.c, or as its weights alone.",
        .examples = "  ckpt-convert out/ -o my-gpt2/\n"
                    "  ckpt-convert out/ --to llmc --precision bf16 -o gpt2_bf16.bin\n",
        .see_also = "ckpt-inspect(1), lmpipe-checkpoint(5)",
        .options = OPTIONS,
        .run = run,
    };
    return tool_main(&tool, &(Options){0}, argc, argv);
}
