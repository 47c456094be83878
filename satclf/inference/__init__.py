"""Running, saving and loading models. Keras is imported only once a Keras model is used."""

from satclf.inference.prediction import predict
from satclf.inference.predictor import Model, Predictions, Predictor
from satclf.inference.serialization import facts_of, get_predictor, load, save
