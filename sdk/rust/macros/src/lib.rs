//! The attribute that `ondue-sdk` re-exports.

use proc_macro::TokenStream;
use quote::quote;

/// Makes a function `fn(Task<P>) -> Result<R>` the crate's executor. It stays callable, for tests.
#[proc_macro_attribute]
pub fn executor(arguments: TokenStream, item: TokenStream) -> TokenStream {
    syn::parse_macro_input!(arguments as syn::parse::Nothing);
    let function = syn::parse_macro_input!(item as syn::ItemFn);
    if let Some(asyncness) = function.sig.asyncness {
        let why = "an executor is a plain function: the daemon runs other tasks while it waits";
        return syn::Error::new_spanned(asyncness, why).to_compile_error().into();
    }
    let name = &function.sig.ident;
    quote! {
        #function

        const _: () = {
            use ::ondue_sdk::__private as __sdk;

            struct __Executor;

            impl __sdk::Guest for __Executor {
                fn run(param: ::std::string::String) -> __sdk::Outcome {
                    __sdk::run(self::#name, &param)
                }
            }

            #[cfg(target_family = "wasm")]
            __sdk::export!(__Executor with_types_in __sdk::bindings);
            #[cfg(not(target_family = "wasm"))]
            const _: fn(::std::string::String) -> __sdk::Outcome = <__Executor as __sdk::Guest>::run;
        };
    }
    .into()
}
