/* tokenize: text to a token stream, and back. */
#include "base/tool.h"
#include "data/print.h"
#include "text/corpus.h"

#include <stdio.h>

typedef struct {
    TextRules rules;
    const char *separator, *merges;
    bool lines, ids, count, decode, json, quiet;
} Options;

static const Option OPTIONS[] = {
    OPTION_GROUP("Input"),
    OPTION(Options, FLAG, lines, "lines", NULL, "each line is a document (by default, each file)"),
    OPTION(Options, TEXT, separator, "separator", "TEXT", "TEXT ends a document, and is dropped"),
    OPTION(Options, FLAG, rules.raw, "raw", NULL, "keep a byte-order mark and carriage returns"),
    OPTION(Options, CHOICE, rules.invalid, "invalid", INVALID_CHOICES,
           "what to do with bytes that are not UTF-8 (error)"),
    OPTION(Options, TEXT, merges, "merges", "FILE", "a merge table to use in place of GPT-2's"),
    OPTION_GROUP("Output"),
    OPTION(Options, FLAG, ids, "ids", NULL, "print a line of decimal ids for each document"),
    OPTION(Options, FLAG, count, "count", NULL, "print only the number of tokens"),
    OPTION(Options, FLAG, decode, "decode", NULL, "read token streams and print their text"),
    OPTION(Options, FLAG, json, "json", NULL, "print an object for each document, or for --count"),
    OPTION_QUIET(Options),
    {0},
};

typedef struct {
    const Options *options;
    StreamWriter *stream; /* unless the output is for reading */
    Printer printer;
} Output;

static bool put_document(void *context, const int32_t *ids, int64_t count, bool last, Error *err) {
    Output *out = context;
    Record record = {.ids = ids, .count = count, .last = last};
    return out->options->count ||
           (out->stream ? stream_writer_put(out->stream, &record, err) : printer_put(&out->printer, &record, err));
}

static void report(const Options *opt, const CorpusCounts *counts) {
    if (opt->count && opt->json) {
        printf("{\"documents\":%lld,\"tokens\":%lld,\"bytes\":%lld}\n", (long long)counts->documents,
               (long long)counts->tokens, (long long)counts->bytes);
    } else if (opt->count) {
        printf("%lld\n", (long long)counts->tokens);
    }
    note("%s in %s, from %s", label_counted(counts->tokens, "token").text,
         label_counted(counts->documents, "document").text, label_bytes((double)counts->bytes).text);
    if (counts->empty_documents) note("skipped %s", label_counted(counts->empty_documents, "empty document").text);
}

static bool encode(const Options *opt, const Invocation *call, Error *err) {
    Vocab vocab = vocab_gpt2();
    File standard_output = file_standard_output();
    Output out = {.options = opt, .printer.style = opt->json ? PRINT_JSON : PRINT_IDS};
    CorpusJob job = {
        .rules = opt->rules, .separator = opt->lines ? "\n" : opt->separator, .sink = put_document, .context = &out};
    CorpusCounts counts = {0};
    bool ok = !opt->merges || vocab_load_merges(&vocab, opt->merges, err);
    job.tokenizer = ok ? tokenizer_new(&vocab, err) : NULL;
    ok = ok && (job.tokenizer || (opt->merges && fail_at(err, "%s: ", opt->merges)));
    if (ok) out.printer.bpe = tokenizer_bpe(job.tokenizer);
    if (ok && !opt->ids && !opt->count && !opt->json) {
        out.stream = stream_writer_open(&standard_output, &vocab, err);
        ok = out.stream != NULL;
    }
    ok = ok && corpus_tokenize(&job, call->words, call->count, &counts, err) &&
         (!out.stream || stream_writer_finish(out.stream, err));
    if (ok) report(opt, &counts);
    stream_writer_close(out.stream);
    printer_free(&out.printer);
    tokenizer_free(job.tokenizer);
    vocab_free(&vocab);
    return ok;
}

static bool decode(const Options *opt, const Invocation *call, Error *err) {
    StreamReader *in = stream_reader_open(call->words, call->count, err);
    if (!in) return false;
    PrintStyle style = opt->json ? PRINT_JSON : opt->ids ? PRINT_IDS : PRINT_TEXT;
    bool needs_text = style == PRINT_TEXT || stream_reader_vocab(in)->kind != VOCAB_NONE;
    Bpe *bpe = needs_text ? bpe_new(stream_reader_vocab(in), err) : NULL;
    const char *between = opt->separator ? opt->separator : END_OF_TEXT;
    Printer printer = {
        .style = style, .bpe = bpe, .between = opt->lines ? "" : between, .after = opt->lines ? "\n" : ""};
    bool ok = (bpe || !needs_text) && stream_reader_drain(in, printer_put, &printer, err);
    printer_free(&printer);
    bpe_free(bpe);
    stream_reader_close(in);
    return ok;
}

static bool run(const void *options, Invocation *call, Error *err) {
    const Options *opt = options;
    if (opt->lines && opt->separator) return fail_usage(err, "--lines and --separator both divide documents; give one");
    if (opt->separator && !*opt->separator) return fail_usage(err, "--separator needs some text");
    if (opt->count && (opt->ids || opt->decode)) return fail_usage(err, "--count goes with neither --ids nor --decode");
    if (opt->decode && opt->merges)
        return fail_usage(err, "--decode takes no --merges: a stream carries its tokenizer");
    return (opt->decode ? decode : encode)(opt, call, err);
}

int main(int argc, char **argv) {
    static const Tool tool = {
        .name = "tokenize",
        .usage = "[OPTION...] [FILE...]",
        .summary = "Turn UTF-8 text into a stream of GPT-2 token ids, or a stream back into text.",
        .examples = "  cat corpus | tokenize | shard -o data/\n"
                    "  echo 'Hello, world' | tokenize --ids\n"
                    "  tokenize --lines corpus | tokenize --decode --json\n",
        .see_also = "shard(1), lmpipe-stream(5)",
        .options = OPTIONS,
        .reads_input = true,
        .run = run,
    };
    return tool_main(&tool, &(Options){0}, argc, argv);
}
