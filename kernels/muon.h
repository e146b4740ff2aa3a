/* The numbers of Muon's iteration, which are the same on every device. */
#pragma once

#include <stdbool.h>

enum { MUON_STEPS = 5 };

/* A step is X = (a + b A + c A^2) X, with A = X X^T. It takes each singular value s to a s + b s^3 + c s^5. */
typedef struct {
    float a, b, c;
} Quintic;

typedef struct {
    double margin, epsilon; /* X is first divided by margin * its Frobenius norm + epsilon. */
    Quintic steps[MUON_STEPS];
} MuonIteration;

/* Newton-Schulz repeats one polynomial. Polar Express (Amsel et al. 2025, arXiv 2505.16932) has for each step the one
   that is best for the singular values that the steps before have left, with a margin of 2% for rounding. */
static inline MuonIteration muon_iteration(bool polar_express) {
    const Quintic usual = {.a = 3.4445F, .b = -4.7750F, .c = 2.0315F};
    const MuonIteration newton_schulz = {.margin = 1, .epsilon = 1e-7, .steps = {usual, usual, usual, usual, usual}};
    const MuonIteration polar = {.margin = 1.02,
                                 .epsilon = 1e-6,
                                 .steps = {{.a = 8.15655452F, .b = -22.48329293F, .c = 15.87876992F},
                                           {.a = 4.04292994F, .b = -2.80891747F, .c = 0.50001785F},
                                           {.a = 3.89166780F, .b = -2.77248415F, .c = 0.50606482F},
                                           {.a = 3.28575366F, .b = -2.36812949F, .c = 0.46449024F},
                                           {.a = 2.34654133F, .b = -1.70978284F, .c = 0.42323551F}}};
    return polar_express ? polar : newton_schulz;
}

/* NorMuon's floor under a neuron's second moment, and under the norm of the scaled update. */
#define NORMUON_FLOOR 1e-10F
