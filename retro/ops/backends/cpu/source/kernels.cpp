// The library's entry points. Nothing here depends on PyTorch's or Python's headers.
#include "activation.h"
#include "attention_backward.h"
#include "linear.h"
#include "matmul.h"
#include "norm.h"
#include "rotary.h"
#include "sample.h"

EXPORT(activate)
EXPORT(activate_backward)
EXPORT(attention)
EXPORT(attention_backward)
EXPORT(linear)
EXPORT(logsumexp)
EXPORT(logsumexp_backward)
EXPORT(matmul)
EXPORT(norm)
EXPORT(norm_backward)
EXPORT(paged_attention)
EXPORT(rotate)
EXPORT(sample)
EXPORT(softmax)
EXPORT(softmax_backward)
