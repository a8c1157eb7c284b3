/* Trains a perceptron on Fashion-MNIST, alone or on any number of workers:
 *
 *     paceline run --nodes 2 --workers-per-node 2 -- build/release/fashion-mnist */
#include <ctype.h>
#include <getopt.h>
#include <paceline.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "mlp.h"

static const float learning_rate = 0.001F;

static pace_job *running_job;

/* The loop then ends as soon as no work would be lost with this process. */
static void on_sigterm(int number)
{
    (void)number;
    pace_job_preempt(running_job); /* NOLINT(*-signal-handler,cert-sig30-c): it is safe here. */
}

/* Gradients are summed in each step. The state is what a checkpoint and a joiner get. */
static void describe(pace_job *job, struct mlp *mlp)
{
    const char *groups[] = {"model", "optimizer/mean", "optimizer/variance"};
    for (struct tensor *t = mlp->tensors; t < mlp->tensors + TENSORS; t++) {
        float *arrays[] = {t->value, t->mean, t->variance};
        pace_segment_add(job, t->name, PACE_GRADIENT, PACE_F32, t->dimensions, t->shape, NULL);
        for (int i = 0; i < 3; i++) {
            char path[64];
            snprintf(path, sizeof path, "%s/%s", groups[i], t->name);
            pace_state_add_tensor(job, path, PACE_F32, t->dimensions, t->shape, arrays[i]);
        }
    }
}

/* A job's first failure is final, so only the call that ends the loop needs checking. */
static pace_status train(pace_job *job, struct mlp *mlp, const struct dataset *data)
{
    pace_step step = PACE_STEP_INIT;
    pace_batch batch = PACE_BATCH_INIT;
    pace_status status;
    running_job = job;
    signal(SIGTERM, on_sigterm);
    while ((status = pace_next_step(job, &step)) == PACE_OK) {
        /* This worker's slots. More come if a peer fails, and none while it is catching up. */
        while (pace_next_batch(job, &batch) == PACE_OK) {
            pace_backward(job, mlp_gradient(mlp, data, batch.indices, (int)batch.count),
                          batch.count);
            for (uint32_t i = 0; i < TENSORS; i++)
                pace_add(job, i, mlp->tensors[i].gradient);
        }
        /* Now each gradient becomes the mean over the whole batch. */
        for (uint32_t i = 0; i < TENSORS; i++)
            pace_read(job, i, mlp->tensors[i].gradient, NULL);
        mlp_adam(mlp, learning_rate, step.number);
        pace_job_set_lr(job, learning_rate);
    }
    signal(SIGTERM, SIG_DFL);
    return status;
}

static int usage(FILE *out)
{
    fprintf(out,
            "Usage: fashion-mnist [--data FOLDER] [--epochs N] [--batch-size N] [--seed N]\n"
            "FOLDER has the four IDX files, gzipped or plain. The batch size is at most %d.\n",
            8 * MAX_BATCH);
    return out == stdout ? 0 : 2;
}

static uint64_t whole_number(const char *text, uint64_t most)
{
    char *end;
    uint64_t number = strtoull(text, &end, 10);
    if (isdigit((unsigned char)text[0]) && *end == '\0' && number <= most)
        return number;
    fprintf(stderr, "'%s' is not a whole number up to %llu\n", text, (unsigned long long)most);
    exit(usage(stderr));
}

static const char *parse(int argc, char **argv, pace_options *options)
{
    static const struct option flags[] = {{"data", 1, 0, 'd'},       {"epochs", 1, 0, 'e'},
                                          {"batch-size", 1, 0, 'b'}, {"seed", 1, 0, 's'},
                                          {"help", 0, 0, 'h'},       {0}};
    const char *folder = "/usr/share/datasets/fashion-mnist";
    for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
        if (flag == 'd')
            folder = optarg;
        else if (flag == 'e')
            options->epochs = whole_number(optarg, UINT32_MAX);
        else if (flag == 'b')
            options->batch_size = (uint32_t)whole_number(optarg, (uint64_t)8 * MAX_BATCH);
        else if (flag == 's')
            options->seed = whole_number(optarg, UINT32_MAX);
        else
            exit(usage(flag == 'h' ? stdout : stderr));
    }
    if (optind < argc)
        exit(usage(stderr));
    return folder;
}

int main(int argc, char **argv)
{
    pace_options options = PACE_OPTIONS_INIT;
    options.epochs = 5;
    options.batch_size = 256;
    const char *folder = parse(argc, argv, &options);

    struct dataset training = {0};
    struct dataset test = {0};
    pace_status status = PACE_FAILED;
    if (dataset_load(&training, folder, "train") && dataset_load(&test, folder, "t10k")) {
        struct mlp mlp;
        pace_job *job;
        mlp_init(&mlp, options.seed);
        options.samples = training.count;
        pace_job_new(&options, &job);
        describe(job, &mlp);
        status = train(job, &mlp, &training);
        if (status < 0)
            fprintf(stderr, "%s\n", pace_job_error(job));
        if (pace_job_is_finished(job) && pace_job_is_leader(job))
            printf("test accuracy %.3f\n", mlp_accuracy(&mlp, &test));
        pace_job_free(job);
        mlp_free(&mlp);
    }
    dataset_free(&training);
    dataset_free(&test);
    return status < 0;
}
