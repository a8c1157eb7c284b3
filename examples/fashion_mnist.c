/* Trains a perceptron on Fashion-MNIST, alone or on any number of workers:
 *
 *     paceline run --nodes 2 --workers-per-node 2 -- build/release/fashion-mnist
 *
 * With mlp_gpu.c in the place of mlp_cpu.c, this is fashion-mnist-gpu. */
#include <ctype.h>
#include <getopt.h>
#include <paceline.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "mlp.h"

/* Small batches and a gentle rate suit async mode too, where gradients are a few steps old. */
enum { BATCH_SIZE = 64 };
static const double first_rate = 0.0005;

static pace_job *running_job;

/* The loop then ends as soon as no work would be lost with this process. */
static void on_sigterm(int number)
{
    (void)number;
    pace_job_preempt(running_job); /* NOLINT(*-signal-handler,cert-sig30-c): it is safe here. */
}

/* Gradients are summed in each step. The state is what a checkpoint and a joiner get. The
 * parameters are what servers keep with --mode async. */
static void describe(pace_job *job, struct mlp *mlp)
{
    const char *groups[] = {"model", "optimizer/mean", "optimizer/variance"};
    for (struct tensor *t = mlp->tensors; t < mlp->tensors + TENSORS; t++) {
        float *arrays[] = {t->value, t->mean, t->variance};
        uint32_t segment = 0;
        pace_parameter parameter = {sizeof parameter, t->value, {t->mean, t->variance}};
        pace_segment_add(job, t->name, PACE_GRADIENT, PACE_F32, t->dimensions, t->shape, &segment);
        pace_parameter_set(job, segment, &parameter);
        for (int i = 0; i < 3; i++) {
            char path[64];
            snprintf(path, sizeof path, "%s/%s", groups[i], t->name);
            pace_state_add_tensor(job, path, PACE_F32, t->dimensions, t->shape, arrays[i]);
        }
    }
}

static void update(pace_job *job, struct mlp *mlp, const pace_step *step)
{
    pace_optimizer adam = PACE_OPTIMIZER_INIT;
    adam.method = PACE_ADAM;
    adam.lr = pace_lr_cosine(step->number, pace_job_total_steps(job), first_rate, 0);
    pace_optimizer_set(job, 0, &adam);
    if (pace_job_is_async(job)) {
        pace_update(job);
        return;
    }
    /* A program's own optimizer, which may be on a GPU, reads the means over the whole batch. */
    for (uint32_t i = 0; i < TENSORS; i++)
        pace_read(job, i, mlp->tensors[i].gradient, NULL);
    mlp_adam(mlp, (float)adam.lr, step->number);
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
        update(job, mlp, &step);
    }
    signal(SIGTERM, SIG_DFL);
    return status;
}

static int usage(FILE *out)
{
    fprintf(out,
            "Usage: fashion-mnist%s [--data FOLDER] [--epochs N] [--batch-size N] [--micro-batch "
            "N] [--seed N]\n"
            "FOLDER has the four IDX files, gzipped or plain. The batch size is at most %d.\n",
            mlp_needs_gpu ? "-gpu" : "", 8 * MAX_BATCH);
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
    static const struct option flags[] = {{"data", 1, 0, 'd'},
                                          {"epochs", 1, 0, 'e'},
                                          {"batch-size", 1, 0, 'b'},
                                          {"seed", 1, 0, 's'},
                                          {"micro-batch", 1, 0, 'm'},
                                          {"help", 0, 0, 'h'},
                                          {0}};
    const char *folder = "/usr/share/datasets/fashion-mnist";
    for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
        if (flag == 'd')
            folder = optarg;
        else if (flag == 'e')
            options->epochs = whole_number(optarg, UINT32_MAX);
        else if (flag == 'b')
            options->batch_size = (uint32_t)whole_number(optarg, (uint64_t)8 * MAX_BATCH);
        else if (flag == 'm')
            options->micro_batch = (uint32_t)whole_number(optarg, MAX_BATCH);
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
    options.batch_size = BATCH_SIZE;
    const char *folder = parse(argc, argv, &options);
    int gpu = pace_gpu();
    if (gpu >= 0 && !mlp_needs_gpu) {
        fprintf(stderr,
                "this worker was given GPU %d, but fashion-mnist trains on the CPU; run "
                "fashion-mnist-gpu, or leave out --gpus\n",
                gpu);
        return 1;
    }
    if (gpu < 0 && mlp_needs_gpu)
        gpu = 0;

    struct dataset training = {0};
    struct dataset test = {0};
    bool loaded = dataset_load(&training, folder, "train") && dataset_load(&test, folder, "t10k");

    /* The job comes before the model, and even without data, as it tells best why there is no GPU.
     */
    pace_job *job;
    options.samples = loaded ? training.count : 1;
    pace_status status = pace_job_new(&options, &job);
    if (mlp_needs_gpu)
        status = pace_job_set_gpu(job, gpu);

    struct mlp mlp;
    bool ready = loaded && status == PACE_OK;
    if (ready) {
        mlp_init(&mlp, options.seed, gpu);
        describe(job, &mlp);
        status = train(job, &mlp, &training);
        if (pace_job_is_finished(job) && pace_job_is_leader(job))
            printf("test accuracy %.3f\n", mlp_accuracy(&mlp, &test));
    }
    if (status < 0)
        fprintf(stderr, "%s\n", pace_job_error(job));
    pace_job_free(job);
    if (ready)
        mlp_free(&mlp);
    dataset_free(&training);
    dataset_free(&test);
    return !ready || status < 0;
}
