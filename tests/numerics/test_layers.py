"""Our layers and fast kernels against stock Keras and TensorFlow."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from dreamer_tf.numerics import kernels, layers
from tests.support import relative_error


def randn(*shape, seed=0):
    return tf.constant(np.random.default_rng(seed).normal(size=shape), tf.float32)


def output_and_gradients(function, inputs, weights=()):
    @tf.function(autograph=False)
    def compute(inputs):
        output = function(*inputs)
        upstream = tf.cast(randn(*output.shape, seed=9), output.dtype)
        return [output, *tf.gradients(output, [*inputs, *(w.value for w in weights)], upstream)]

    return compute(inputs)


def assert_same_layer(ours, stock, inputs, call_stock=None):
    call_stock = call_stock or stock
    ours(*inputs), call_stock(*inputs)
    weights = [0.3 * randn(*w.shape, seed=i).numpy() for i, w in enumerate(stock.weights)]
    ours.set_weights(weights), stock.set_weights(weights)
    actual = output_and_gradients(ours, inputs, ours.weights)
    expected = output_and_gradients(call_stock, inputs, stock.weights)
    assert max(map(relative_error, actual, expected)) < 2e-5


@settings(max_examples=15)
@given(side=st.integers(1, 6), size=st.integers(2, 6), filters=st.sampled_from([1, 3, 8, 9]))
def test_upsample_is_a_transposed_convolution(side, size, filters):
    stock = keras.layers.Conv2DTranspose(filters, size, strides=2)
    assert_same_layer(layers.Upsample(filters, size), stock, [randn(2, side, side, 5)])


def test_an_unpadded_convolution_is_the_stock_one():
    stock = keras.layers.Conv2D(4, 4, strides=2)
    assert_same_layer(layers.PaddedConvolution(4, 4, 2, "valid"), stock, [randn(2, 9, 9, 3)])


def test_gru_is_the_keras_cell():
    stock = keras.layers.GRUCell(5)
    assert_same_layer(
        layers.GRU(5), stock, [randn(3, 4), randn(3, 5)], lambda x, h: stock(x, [h])[0]
    )


@pytest.mark.parametrize("name", layers.ACTIVATIONS)
def test_dense_and_activations_match_keras(name):
    ours = layers.Dense(6, activation=layers.ACTIVATIONS[name])
    assert_same_layer(ours, keras.layers.Dense(6, activation=name), [3 * randn(8, 4)])


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("count", [3, 4, 11])
def test_chunks_give_the_values_and_gradients_of_the_whole(count, recompute, monkeypatch):
    monkeypatch.setattr(kernels, "_CHUNK", 3)
    halve = layers.PaddedConvolution(4, 4, 2, "valid", activation="relu")
    network = keras.Sequential([halve, layers.Upsample(2, 4)])
    inputs = [randn(count, 8, 8, 3)]
    network(*inputs)
    chunked = functools.partial(kernels.in_chunks, network, recompute=recompute)
    actual, expected = (
        output_and_gradients(f, inputs, network.weights) for f in (chunked, network)
    )
    assert max(map(relative_error, actual, expected)) < 2e-5


def test_half_the_sum_of_squares_and_its_gradient():
    actual, expected = (
        output_and_gradients(function, [randn(2, 3, 5000)])
        for function in (kernels.half_sum_of_squares, lambda x: tf.reduce_sum(x * x / 2, -1))
    )
    assert max(map(relative_error, actual, expected)) < 2e-6


def test_a_split_input_equals_the_whole():
    layer, head, tails = layers.Dense(6, bias_initializer="ones"), randn(3, 2), randn(4, 3, 5)
    expected = [layer(tf.concat([head, tails[t]], axis=1)) for t in range(4)]
    rest, shares = layer.split_input(tails)
    assert relative_error([rest(head, share) for share in shares], expected) < 1e-6


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_long_16_bit_sums_do_not_stall(dtype, monkeypatch):
    monkeypatch.setattr(kernels.hardware, "cpu_features", lambda: {"avx512_bf16"})
    images, bias = tf.ones([8, 32, 32, 16], dtype), tf.zeros([16], dtype)
    gradient = tf.function(lambda b: tf.gradients(kernels.add_bias(images, b), b)[0])(bias)
    product = kernels.matmul(tf.ones([2, 8192], dtype), tf.ones([8192, 2], dtype))
    assert set(gradient.numpy().astype(float)) == set(product.numpy().astype(float).flat) == {8192}


def test_float16_products_overflow_as_on_a_gpu():
    large = tf.fill([1, 1], tf.constant(300, tf.float16))
    assert np.isinf(kernels.matmul(large, large))
