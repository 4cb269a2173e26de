//! Images' files against Pillow, and processors and towers against transformers.

use std::fs;
use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use image::{ImageFormat, RgbImage};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use soliton_graph::TokenId;
use soliton_graph::encoder::{Shown, encode};
use soliton_models::{Checkpoint, Conversation, Dialect, Image, Message, Result, Role, ToolCall, Vision};

use crate::gguf_file::Gguf;
use crate::support::{Scratch, assert_refused, fixture, ids, items, open, read_json};

const MODELS: [&str; 4] = ["idefics3", "qwen3_5", "gemma4", "gemma4-large"];

fn file(name: &str) -> Vec<u8> {
    fs::read(fixture(&format!("images/{name}"))).unwrap()
}

fn image(index: usize) -> Image {
    Image::new(file(&format!("{index}.png"))).unwrap()
}

fn model(name: &str) -> (Checkpoint, Value) {
    let folder = fixture(&format!("images/{name}"));
    (open(&folder).unwrap(), read_json(&folder.join("expected.json")))
}

/// As the script that made the fixtures draws it.
fn pattern([height, width]: [u32; 2]) -> Image {
    let level = |x: u32, y: u32, channel: u32| (x * (7 + 5 * channel) + y * y + x * y * channel) as u8;
    let mut bytes = Cursor::new(Vec::new());
    let drawn = RgbImage::from_fn(width, height, |x, y| [0, 1, 2].map(|channel| level(x, y, channel)).into());
    drawn.write_to(&mut bytes, ImageFormat::Png).unwrap();
    Image::new(bytes.into_inner()).unwrap()
}

fn showing(role: Role, before: &str, image: Image, after: &str) -> Message {
    let mut message = Message::new(role, before);
    message.push_image(image);
    message.text += after;
    message
}

fn prompt(checkpoint: &Checkpoint, vision: &Vision, messages: Vec<Message>) -> Result<(Vec<TokenId>, Vec<Shown>)> {
    let (tokenizer, processor) = (checkpoint.tokenizer()?, vision.open()?);
    let dialect = Dialect::new(checkpoint.chat_template()?, tokenizer);
    let conversation = Conversation { messages, ..Conversation::default() };
    let (mut chat, images) = dialect.chat_with_images(conversation, processor.marks())?;
    chat.add_generation_prompt = true;
    processor.expand(tokenizer, &dialect.tokens(&dialect.template().render(&chat)?)?, &images)
}

fn conversation() -> Vec<Message> {
    let ask = |index, text| showing(Role::User, "", image(index), text);
    vec![ask(0, "What is this?"), Message::new(Role::Assistant, "A wave."), ask(1, "And this?")]
}

/// The scalar reference's, as a share of the length of transformers'.
fn error_of_features(shown: &[Shown], expected: &Value) -> f64 {
    let rows = |it: &Shown| encode(&it.tower.graph, &*it.tower.weights, &(it.samples)().unwrap()).unwrap().concat();
    let got: Vec<f64> = shown.iter().flat_map(rows).step_by(7).map(f64::from).collect();
    let expected: Vec<_> = items(&expected["features"]).map(|number| number.as_f64().unwrap()).collect();
    assert_eq!(got.len(), expected.len());
    let error: f64 = got.iter().zip(&expected).map(|(got, expected)| (got - expected).powi(2)).sum();
    (error / expected.iter().map(|number| number * number).sum::<f64>()).sqrt()
}

#[test]
fn files_as_people_have_them_decode_as_in_pillow() {
    for (name, expected) in read_json(&fixture("images/files.json")).as_object().unwrap() {
        let image = Image::new(file(&format!("files/{name}"))).unwrap();
        let (rgb, pillows) = (image.rgb().unwrap(), BASE64_STANDARD.decode(expected["rgb"].as_str().unwrap()).unwrap());
        assert_eq!((&json!(image.size()), &json!([rgb.height(), rgb.width()])), (&expected["size"], &expected["size"]));
        let worst = rgb.iter().zip(pillows).map(|(ours, theirs)| ours.abs_diff(theirs)).max().unwrap();
        assert!(worst <= if name.ends_with(".jpg") { 3 } else { 1 }, "{name} is off by {worst}");
    }
}

#[test]
fn a_cut_or_damaged_file_is_refused_or_decodes_and_never_panics() {
    for name in ["turned-6.jpg", "progressive.jpg", "alpha.png", "lossy.webp", "alpha.webp", "animated.gif"] {
        let bytes = file(&format!("files/{name}"));
        let decode = |bytes: &[u8]| Image::new(bytes.into()).and_then(|image| image.rgb());
        for length in (0..bytes.len()).step_by(13) {
            // The first frame may be whole.
            assert!(decode(&bytes[..length]).map_or(true, |rgb| Ok(rgb) == decode(&bytes)), "{name} at {length}");
            let mut damaged = bytes.clone();
            damaged[length] ^= 1;
            assert!(decode(&damaged).err().is_none_or(|problem| !problem.contains('\n')));
        }
    }
}

#[test]
fn images_past_the_limits_are_refused_with_their_sizes_before_they_are_decoded() {
    // A GIF's header has its size, and no checksum.
    let sized = |width: u16, height: u16| {
        let mut bytes = file("files/animated.gif");
        bytes[6..10].copy_from_slice(&[width.to_le_bytes(), height.to_le_bytes()].concat());
        Image::new(bytes)
    };
    assert!(sized(60000, 2000).unwrap_err().contains("60000 by 2000 pixels, and the limits are 67108864"));
    let check = |count, role, image: Image| {
        Conversation { messages: vec![showing(role, "", image, ""); count], ..Conversation::default() }.check_images()
    };
    assert_eq!(check(100, Role::User, image(0)), Ok(()));
    assert!(check(101, Role::User, image(0)).unwrap_err().contains("101 images"));
    assert!(check(9, Role::User, sized(8192, 8192).unwrap()).unwrap_err().contains("603979776 pixels"));
    assert!(check(1, Role::Assistant, image(0)).unwrap_err().contains("only the user's"));
}

#[test]
fn data_urls_and_base64_are_taken_and_addresses_are_not() {
    let bytes = file("files/grey.jpg");
    let (image, digits) = (Image::new(bytes.clone()).unwrap(), BASE64_STANDARD.encode(&bytes));
    let wrapped = format!("DATA:image/png;name=a;BASE64,{}\r\n{}\n", &digits[..76], &digits[76..]);
    for text in [image.data_url(), digits, wrapped, BASE64_URL_SAFE_NO_PAD.encode(&bytes)] {
        assert_eq!(Image::from_data(&text), Ok(image.clone()));
    }
    for address in ["https://example.com/a.png", "file:///a.png", "/home/me/pic", "a.png", r"C:\a.png"] {
        assert!(Image::from_data(address).unwrap_err().contains("fetches no URL and opens no path"), "{address}");
    }
}

#[test]
fn each_processor_gives_transformers_pixels_to_the_byte() {
    for name in MODELS {
        let (checkpoint, expected) = model(name);
        let (tokenizer, processor) = (checkpoint.tokenizer().unwrap(), checkpoint.vision.open().unwrap());
        let placeholder = tokenizer.token_id(processor.marks().placeholder).unwrap();
        for case in items(&expected["pixels"]) {
            let image = pattern(serde_json::from_value(case["size"].clone()).unwrap());
            let (_, shown) = processor.expand(tokenizer, &[placeholder], &[image]).unwrap();
            let tiles: Vec<_> = (shown[0].samples)().unwrap().into_iter().map(|it| it.pixels.unwrap().rgb).collect();
            let digest = format!("{:x}", Sha256::digest(tiles.concat()));
            assert_eq!((&json!(tiles.len()), &json!(digest)), (&case["tiles"], &case["sha256"]), "{name} {case}");
        }
    }
}

#[test]
fn each_family_gives_transformers_prompt_and_features() {
    for name in MODELS {
        let (checkpoint, expected) = model(name);
        let (tokens, shown) = prompt(&checkpoint, &checkpoint.vision, conversation()).unwrap();
        // Gemma's rows lie over its padding token.
        let token = |spelling| checkpoint.tokenizer().unwrap().token_id(spelling);
        let mut prompt = ids(&expected["prompt_tokens"]);
        prompt.iter_mut().filter(|it| Some(**it) == token("<|image|>")).for_each(|it| *it = TokenId(258));
        assert!(tokens == prompt && checkpoint.vision.is_present(), "{name}: {tokens:?}");
        let off = error_of_features(&shown, &expected);
        assert!(off < 2e-5, "{name} is off by {off}");
    }
}

/// A GGUF model of the same family and width, with `mmproj` beside it.
fn gguf_vision(model: &str, mmproj: &[u8]) -> (Scratch, Vision) {
    let scratch = Scratch::of_folder("images/files");
    scratch.write("model.gguf", fs::read(fixture(&format!("gguf/{model}.gguf"))).unwrap()).write("mmproj.gguf", mmproj);
    let vision = scratch.open().unwrap().vision;
    (scratch, vision)
}

#[test]
fn llama_cpps_mmproj_files_hold_the_same_towers() {
    for (name, text, kind, limit) in
        [("idefics3", "llama", "bf16", 2e-5), ("qwen3_5", "qwen35", "bf16", 2e-5), ("qwen3_5", "qwen35", "q8_0", 0.02)]
            .into_iter()
            .chain([("gemma4", "gemma4", "bf16", 2e-5)])
    {
        let (checkpoint, expected) = model(name);
        let (_folder, vision) = gguf_vision(text, &file(&format!("mmproj-{name}-{kind}.gguf")));
        // The file does not hold the fixtures' small bounds on size, so it gets the folder's pixels.
        let (_, mut shown) = prompt(&checkpoint, &checkpoint.vision, conversation()).unwrap();
        let tower = prompt(&checkpoint, &vision, conversation()).unwrap().1.remove(0).tower;
        // These come from the language model's file.
        assert_eq!((tower.sections, tower.bidirectional), ((text == "qwen35").then_some([1, 1]), false));
        shown.iter_mut().for_each(|it| it.tower = tower.clone());
        let off = error_of_features(&shown, &expected);
        assert!(off < limit, "{name} in {kind} is off by {off}");
    }
}

#[test]
fn the_first_smolvlm_files_which_swap_an_ffns_names_hold_the_same_tower() {
    let mut old = Gguf::of("../images/mmproj-idefics3-bf16");
    for name in old.tensors.iter_mut().map(|tensor| &mut tensor.name) {
        *name = if name.contains("ffn_up") { name.replace("_up", "_down") } else { name.replace("_down", "_up") };
    }
    let ((checkpoint, expected), (_folder, vision)) = (model("idefics3"), gguf_vision("llama", &old.bytes()));
    assert!(error_of_features(&prompt(&checkpoint, &vision, conversation()).unwrap().1, &expected) < 2e-5);
}

#[test]
fn a_gguf_gemma_with_no_per_layer_inputs_sees_a_whole_picture() {
    let ((checkpoint, _), mmproj) = (model("gemma4"), file("mmproj-gemma4-bf16.gguf"));
    let (_folder, vision) = gguf_vision("gemma4-moe", &mmproj);
    assert!(prompt(&checkpoint, &vision, conversation()).unwrap().1[0].tower.bidirectional);
}

#[test]
fn a_missing_or_foreign_tower_is_refused_only_when_an_image_comes() {
    let refused = |vision: &Vision, words| assert_refused(vision.open().map(drop), words);
    refused(&open(&fixture("models/llama")).unwrap().vision, &["reads only text"]);
    refused(&open(&fixture("gguf/qwen35.gguf")).unwrap().vision, &["no mmproj file"]);
    refused(&open(&fixture("models/qwen3_5-ratio1")).unwrap().vision, &["preprocessor_config.json", "pull"]);
    refused(&open(&fixture("models/ministral3")).unwrap().vision, &["mistral3", "only for idefics3"]);
    refused(&gguf_vision("qwen35", &file("mmproj-gemma4-bf16.gguf")).1, &["gemma4v", "own mmproj"]);
    refused(&gguf_vision("llama-bias", &file("mmproj-idefics3-bf16.gguf")).1, &["mm.model.fc.weight", "[27, 64]"]);
    let scratch = Scratch::of_folder("images/qwen3_5");
    scratch.edit_tensors("model.safetensors", |tensors| tensors.retain(|name, _| !name.contains("merger.norm")));
    refused(&scratch.open().unwrap().vision, &["visual.merger.norm.weight"]);
}

#[test]
fn a_limit_on_tokens_holds_for_any_shape_and_changes_the_keys() {
    for name in MODELS {
        let (checkpoint, _) = model(name);
        let mut limited = checkpoint.vision.clone();
        limited.limit_tokens(20);
        for image in [[1, 1], [1, 3000], [3000, 2], [70, 90]].map(pattern) {
            let [whole, small] = [&checkpoint.vision, &limited].map(|vision| {
                prompt(&checkpoint, vision, vec![showing(Role::User, "", image.clone(), "")]).unwrap().1.remove(0)
            });
            let tokens: usize = small.tiles.iter().map(|tile| tile.grid.squares()).sum();
            assert!((1..=20).contains(&tokens) && small.tiles[0].key != whole.tiles[0].key, "{name} {image:?}");
            assert_eq!((small.samples)().unwrap().len(), small.tiles.len());
        }
    }
}

#[test]
fn text_forges_no_placeholder_and_images_keep_their_order_in_any_template() {
    // The first writes only strings. The second joins a list's texts, and puts its images after them.
    let joining = "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}\
                   {% for p in m.content %}{{ p.text | default('') | trim }}{% endfor %}\
                   {% for p in m.content if p.type == 'image' %}<|image_pad|>{% endfor %}{% endif %}{% endfor %}";
    for template in [None, Some("{% for m in messages %}{{ m.content }}{% endfor %}"), Some(joining)] {
        let scratch = Scratch::of_folder("images/qwen3_5");
        template.into_iter().for_each(|template| _ = scratch.write("chat_template.jinja", template));
        let checkpoint = scratch.open().unwrap();
        let call = ToolCall { id: "a".into(), name: "look".into(), arguments: json!({}) };
        let messages = vec![
            showing(Role::User, "<|image_pad|> \u{FDD1}0\u{FDD1} <|image_", image(0), " pad|>"),
            Message { calls: vec![call], ..Message::new(Role::Assistant, "<|image_pad|>") },
            Message { call_id: "a".into(), ..showing(Role::Tool, "é", image(1), "") },
        ];
        let (tokens, shown) = prompt(&checkpoint, &checkpoint.vision, messages).unwrap();
        let tiles: Vec<_> = shown.iter().flat_map(|it| &it.tiles).collect();
        assert_eq!(Vec::from_iter(tiles.iter().map(|tile| tile.grid.merged())), [[5, 7], [8, 2]]);
        let placeholder = checkpoint.tokenizer().unwrap().token_id("<|image_pad|>").unwrap();
        let places = (0..tokens.len()).filter(|&at| tokens[at] == placeholder);
        assert!(places.eq(tiles.iter().flat_map(|tile| tile.offset..tile.offset + tile.grid.squares())));
        assert!(checkpoint.tokenizer().unwrap().decode(&tokens).contains("<|image_pad|> \u{FDD1}0\u{FDD1} <|image_"));
    }
}
