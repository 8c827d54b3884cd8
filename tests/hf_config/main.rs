//! `HfConfig` against transformers and other published code, and on files that are untidy or wrong.

mod files;
mod layers;
mod measured;
mod unknown;
mod written;

use kvrope::{ConfigError, Error, HfConfig};
use serde_json::{Value, json};

fn llama(fields: Value) -> Value {
    let mut config = json!({"model_type": "llama", "hidden_size": 64, "num_attention_heads": 8});
    config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    config
}

fn parse(config: &Value) -> HfConfig {
    HfConfig::parse(&config.to_string()).unwrap()
}

fn config_error<T: std::fmt::Debug>(result: kvrope::Result<T>) -> ConfigError {
    match result {
        Err(Error::Config(error)) => error,
        other => panic!("expected a configuration error, got {other:?}"),
    }
}

fn refusal(config: &HfConfig) -> ConfigError {
    config_error(config.rope())
}
