"""conv2d, relu and fc one after another, on oneDNN alone and mixed with the NumPy kernels."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import optest_ops
from optest import check_grad, check_output
from optest_ops import onednn

from ..conv.reference import conv2d as conv2d_reference
from ..dense.reference import fc as fc_reference

# 17 and 19 channels leave the last block partly filled.
INPUT_SHAPE, FILTER_SHAPE, FEATURES_SHAPE = (4, 17, 6, 5), (19, 17, 3, 3), (4, 19, 4, 3)


def on_numpy(function):
    return lambda *arrays: function(*map(np.asarray, arrays))


NAMES = ["conv2d", "conv2d_grad", "relu", "relu_grad", "fc", "fc_grad"]
PLACES = {
    "onednn": onednn,
    "cpu": SimpleNamespace(**{name: on_numpy(getattr(optest_ops, name)) for name in NAMES}),
}


class Chain:
    """Each operator gets the result of the last as it is."""

    def __init__(self, *places):
        self.first, self.second, self.third = (PLACES[place] for place in places)

    def activations(self, x, filter):
        features = self.first.conv2d(x, filter)
        return features, self.second.relu(features)

    def forward(self, x, filter, w, bias):
        return np.asarray(self.third.fc(self.activations(x, filter)[1], w, bias))

    def backward(self, grad_out, x, filter, w, bias):
        features, active = self.activations(x, filter)
        grad_active, *fc_grads = self.third.fc_grad(grad_out, active, w, bias)
        conv_grads = self.first.conv2d_grad(self.second.relu_grad(grad_active, features), x, filter)
        return tuple(map(np.asarray, (*conv_grads, *fc_grads)))


def chain_reference(x, filter, w, bias):
    return fc_reference(np.maximum(conv2d_reference(x, filter), 0), w, bias)


@pytest.fixture
def inputs(draw):
    return draw(*INPUT_SHAPE), draw(*FILTER_SHAPE), draw(19 * 4 * 3, 7), draw(7)


@pytest.mark.parametrize("places", list(itertools.product(PLACES, repeat=3)), ids="-".join)
def test_every_mix_of_places_is_right(places, inputs):
    chain = Chain(*places)
    check_output(chain.forward, inputs, reference=chain_reference)
    check_grad(chain.forward, inputs, backward=chain.backward, reference=chain_reference)


def conversions_of_features(call, *arguments):
    """The source and target of each conversion of an array that passes between two operators."""
    with onednn.record_conversions() as conversions:
        call(*arguments)
    return [(each.source, each.target) for each in conversions if each.shape == FEATURES_SHAPE]


def test_the_chain_stays_in_the_format_that_onednn_chose(inputs, draw):
    chain = Chain("onednn", "onednn", "onednn")
    features, active = chain.activations(*inputs[:2])
    assert active.format == features.format != "nchw"
    assert conversions_of_features(chain.forward, *inputs) == []
    assert conversions_of_features(chain.backward, draw(4, 7), *inputs) == []


def test_a_chain_converts_once_each_way_where_it_meets_a_cpu_operator(inputs, draw):
    # np.asarray would view nhwc with no conversion at all, so this takes the row-major form.
    x, filter, w, bias = inputs
    features = onednn.conv2d(x, filter)

    def forward_and_backward():
        active = onednn.relu(features).to_numpy()
        grad_active = optest_ops.fc_grad(draw(4, 7), active, w, bias)[0]
        onednn.conv2d_grad(onednn.relu_grad(grad_active, features), x, filter)

    chosen = features.format
    assert conversions_of_features(forward_and_backward) == [(chosen, "nchw"), ("nchw", chosen)]


@pytest.mark.parametrize("channels", range(1, 17))
def test_a_first_layer_never_sends_its_cotangent_through_nchw(draw, channels):
    # With under a block of channels, oneDNN may have no filter gradient in the format of its own forward.
    x, filter = draw(4, channels, 6, 5), draw(19, channels, 3, 3)
    features = onednn.conv2d(x, filter)
    conversions = conversions_of_features(onednn.conv2d_grad, features, x, filter)
    assert conversions in ([], [(features.format, "nhwc")])


def test_two_convolutions_hand_over_without_conversion(inputs, draw):
    x, filter, second = *inputs[:2], draw(21, 19, 3, 3)

    def forward_and_backward():
        features = onednn.conv2d(x, filter)
        active = onednn.relu(features)
        grad_active, _ = onednn.conv2d_grad(onednn.conv2d(active, second), active, second)
        onednn.conv2d_grad(onednn.relu_grad(grad_active, features), x, filter)

    assert conversions_of_features(forward_and_backward) == []


@pytest.mark.parametrize("onednn_first", [True, False])
def test_gradients_from_a_onednn_and_a_cpu_consumer_add_up(inputs, draw, onednn_first):
    def forward(x, filter, w, other_w):
        features = onednn.conv2d(x, filter)
        return onednn.fc(features, w).to_numpy(), optest_ops.fc(features.to_numpy(), other_w)

    def backward(grad_outs, x, filter, w, other_w):
        features = onednn.conv2d(x, filter)
        blocked, grad_w, _ = onednn.fc_grad(grad_outs[0], features, w)
        plain, grad_other_w, _ = optest_ops.fc_grad(grad_outs[1], features.to_numpy(), other_w)
        total = blocked + plain if onednn_first else plain + blocked
        return *map(np.asarray, (*onednn.conv2d_grad(total, x, filter), grad_w)), grad_other_w

    def reference(x, filter, w, other_w):
        features = conv2d_reference(x, filter)
        return fc_reference(features, w), fc_reference(features, other_w)

    inputs = (*inputs[:3], draw(19 * 4 * 3, 2))
    check_output(forward, inputs, reference=reference)
    check_grad(forward, inputs, backward=backward, reference=reference)
