//! The fields that look as if they concern RoPE or the heads, and that nothing here reads.

use std::collections::BTreeSet;

use serde_json::Value;

use super::field::Field;
use super::model::Model;
use super::source;

/// What is read in every family, or follows from what is.
const USUAL: &str = "num_attention_heads head_dim qk_head_dim qk_nope_head_dim rope_theta \
    partial_rotary_factor max_position_embeddings original_max_position_embeddings rope_scaling \
    rope_parameters per_layer_config";
/// What some scaling reads among the parameters.
const PARAMETERS: &str = "rope_type type rope_theta partial_rotary_factor factor alpha truncate \
    max_position_embeddings original_max_position_embeddings beta_fast beta_slow attention_factor \
    mscale mscale_all_dim low_freq_factor high_freq_factor short_factor long_factor short_mscale \
    long_mscale mrope_section mrope_interleaved";

/// Parts of names. An underscore also stands for either end of a name.
const OF_ROPE: &str = "rope_ _rope rotary _rotat yarn ntk theta alibi nope_ mscale _freq_base \
    _freq_scale _position_emb _positional_ _position_enc _pos_emb _pos_enc _pos_type _position_type \
    _use_mla_";
const OF_HEADS: &str = "_head_ _heads_ _nhead _kv_ _key_value_ _multi_query_ _multiquery_ \
    _query_groups_ _attention_groups_ _gqa_ _mqa_ _attn_type_ _qk_dim _v_dim _key_dim _value_dim";
/// These put a field in another part of the model, or make it about something else.
const ELSEWHERE: &str = "_vision_ _visual_ _vit_ _image_ _audio_ _mm_ _resampler_ _mamba_ _ssm_ \
    _linear_att _linear_num_ _linear_key_ _linear_value_ _linear_head_ _index_ _indexer_ _cross_ \
    _lm_head_ _mtp_ _medusa_ _classifier_ _pruned_ _norm_ _bias_ _dropout_ _gate_ _cache_ \
    _shared_layers_ _type_list_";
/// The objects that may hold an attention layer's settings.
const HOLDERS: &str = "attn attention _block_ _layer_";

fn mentions(name: &str, parts: &str) -> bool {
    let name = format!("_{}_", name.to_lowercase());
    parts.split(' ').any(|part| name.contains(part))
}

/// Their paths from the top of the file.
pub(super) fn fields(model: &Model) -> Vec<String> {
    let mut search = Search { model, read: read_paths(model), found: Vec::new() };
    search.settings(&model.file);
    for name in ["rope_scaling", "rope_parameters"] {
        search.parameters(&model.stated(name));
    }
    search.found
}

fn read_paths(model: &Model) -> BTreeSet<String> {
    let family = model.family;
    let defaults = family.defaults.as_object().into_iter().flatten().map(|(name, _)| name.as_str());
    let usual = USUAL.split(' ').chain(defaults).filter(|&name| !family.names.contains_key(name));
    let names = family.layers.values().map(|layer| &layer.names).chain([&family.names]);
    let sources = names.flat_map(|names| names.values().flatten()).chain(&family.switches);
    let usual = usual.chain(family.skipping.iter().map(|rule| rule.list.as_str()));
    let paths = usual.chain(sources.flat_map(|source| source::paths(source)));
    paths.map(|path| model.file.at(path).path()).collect()
}

struct Search<'a> {
    model: &'a Model<'a>,
    read: BTreeSet<String>,
    found: Vec<String>,
}

impl Search<'_> {
    fn unread<'f>(&self, object: &Field<'f>) -> Vec<(&'f str, &'f Value, Field<'f>)> {
        let entries = object.object().into_iter().flatten();
        let fields = entries.map(|(name, value)| (name.as_str(), value, object.get(name)));
        fields
            .filter(|(.., field)| !field.is_empty() && !self.read.contains(&field.path()))
            .collect()
    }

    fn settings(&mut self, object: &Field) {
        for (name, value, field) in self.unread(object) {
            // An extra that is switched off changes nothing, unlike `use_rope` or `use_mla`.
            let is_off = *value == false && !mentions(name, "_rope _rotary_ _mla_");
            if is_off || mentions(name, ELSEWHERE) {
                continue;
            }
            if mentions(name, OF_HEADS) || mentions(name, OF_ROPE) && !self.model.family.no_rope {
                self.found.push(field.path());
            } else if mentions(name, HOLDERS) {
                self.settings(&field.entry(0).or(field));
            }
        }
    }

    fn parameters(&mut self, object: &Field) {
        for (name, value, field) in self.unread(object) {
            if value.is_object() {
                self.parameters(&field);
            } else if !PARAMETERS.split(' ').any(|known| known == name) {
                self.found.push(field.path());
            }
        }
    }
}
