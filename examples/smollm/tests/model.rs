//! The real model against candle-transformers' Llama, and a small random one against candle's
//! own cache and attention.

use anyhow::{Error, Result};
use candle_core::{D, DType, Tensor};
use candle_transformers::models::llama;
use kvrope::DType::{F32, Q8_0};
use kvrope::{Backend, Format};
use smollm::cache::{CandleCache, KvropeCache};
use smollm::compare::{
    LAYER_TOLERANCE, LOGIT_TOLERANCE, Sequence, difference, layer_difference, logits,
};
use smollm::perplexity::Predictions;
use smollm::{Config, DEFAULT_MODEL, Devices, Files, Model};

const GREEDY_TOKENS: usize = 64;
const SMALL_MODEL: &str = r#"{
    "model_type": "llama", "hidden_size": 256, "intermediate_size": 128, "vocab_size": 100,
    "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2,
    "max_position_embeddings": 512, "rms_norm_eps": 1e-5, "rope_theta": 10000
}"#;

#[test]
fn greedy_story() -> Result<()> {
    assert_same_greedy_tokens("The lighthouse keeper opened the door and saw")
}

#[test]
fn greedy_code() -> Result<()> {
    assert_same_greedy_tokens("def binary_search(items, target):\n    low, high = 0,")
}

#[test]
fn greedy_chat() -> Result<()> {
    assert_same_greedy_tokens(
        "<|im_start|>user\nHow does a bicycle stay upright?<|im_end|>\n<|im_start|>assistant\n",
    )
}

fn assert_same_greedy_tokens(prompt: &str) -> Result<()> {
    let files = Files(DEFAULT_MODEL);
    let json = files.config_json()?;
    let config = Config::parse(&json)?;
    let devices = Devices::open(Backend::Cpu, &config)?;
    let weights = files.weights(&devices.candle)?;
    let prompt = files.tokenizer()?.encode(prompt, true).map_err(Error::from_boxed)?;
    let prompt = prompt.get_ids();

    let mut cache = KvropeCache::new(&config, &devices, F32, prompt.len() + GREEDY_TOKENS)?;
    let model = Model::load(&config, &weights)?;
    let own: Vec<u32> =
        model.greedy(prompt, 0, &mut cache).take(GREEDY_TOKENS).collect::<Result<_>>()?;

    let config = serde_json::from_str::<llama::LlamaConfig>(&json)?.into_config(false);
    let mut cache = llama::Cache::new(true, DType::F32, &config, &devices.candle)?;
    let model = llama::Llama::load(weights, &config)?;
    let (mut text, mut start) = (prompt.to_vec(), 0);
    for _ in 0..GREEDY_TOKENS {
        let unread = Tensor::new(&text[start..], &devices.candle)?.unsqueeze(0)?;
        let logits = model.forward(&unread, start, &mut cache)?;
        start = text.len();
        text.push(logits.squeeze(0)?.argmax(D::Minus1)?.to_scalar()?);
    }
    assert_eq!(own, text[prompt.len()..]);
    Ok(())
}

#[test]
fn cpu_matches_candle() -> Result<()> {
    assert_matches_candle(Backend::Cpu)
}

#[test]
fn the_reference_matches_candle() -> Result<()> {
    assert_matches_candle(Backend::Reference)
}

#[cfg(feature = "cuda")]
#[test]
fn cuda_matches_candle() -> Result<()> {
    assert_matches_candle(Backend::Cuda)
}

#[cfg(feature = "sycl")]
#[test]
fn sycl_matches_candle() -> Result<()> {
    assert_matches_candle(Backend::Sycl)
}

#[cfg(feature = "wgpu")]
#[test]
fn wgpu_matches_candle() -> Result<()> {
    assert_matches_candle(Backend::Wgpu)
}

fn assert_matches_candle(backend: Backend) -> Result<()> {
    let config = Config::parse(SMALL_MODEL)?;
    let (devices, sequence) =
        (Devices::open(backend, &config)?, Sequence { prompt: 9, generated: 4 });
    let model = Model::random(&config, &devices.candle)?;
    let mut candle = CandleCache::new(&config, &devices.candle, sequence.tokens())?;
    let open = |format: Format| KvropeCache::new(&config, &devices, format, sequence.tokens());

    let mut exact = open(F32.into())?;
    let layer = layer_difference(&config, &devices.candle, [&mut exact, &mut candle], sequence)?;
    assert!(layer <= LAYER_TOLERANCE, "a layer differs by {layer}");

    // The lower bound shows that attention reads the quantised values.
    let (rounding, quantising) = (0.0..LOGIT_TOLERANCE, LOGIT_TOLERANCE..0.05);
    let candles = logits(&config, &model, &mut candle, sequence)?;
    for (dtype, expected) in [(F32, rounding), (Q8_0, quantising)] {
        for format in [Format::new(dtype).plain(), config.with_hadamard(dtype.into())] {
            let own = logits(&config, &model, &mut open(format)?, sequence)?;
            let error = difference(&own, &candles)?;
            assert!(expected.contains(&error), "{format}: the logits differ by {error}");
        }
    }
    Ok(())
}

#[test]
fn perplexity_in_steps_equals_that_of_one_pass() -> Result<()> {
    let config = Config::parse(SMALL_MODEL)?;
    let devices = Devices::open(Backend::Cpu, &config)?;
    let model = Model::random(&config, &devices.candle)?;
    let text: Vec<u32> = (0..300).map(|n| n * n % 97).collect();

    let mut cache = KvropeCache::new(&config, &devices, F32, text.len())?;
    let own = Predictions::new(&model, &mut cache, &text)?.perplexity();

    let mut cache = CandleCache::new(&config, &devices.candle, text.len())?;
    let logits = model.logits(&text[..text.len() - 1], 0, &mut cache)?;
    let loss = candle_nn::loss::cross_entropy(&logits, &Tensor::new(&text[1..], &devices.candle)?)?;
    let exact = f64::from(loss.to_scalar::<f32>()?).exp();
    assert!((own / exact - 1.0).abs() < 1e-5, "{own} is not {exact}");
    Ok(())
}
